# packaging/build fills in `saltern_version`, and lays the files out in `staged`.
Name: saltern
Version: %{saltern_version}
Release: 1
Summary: Salt master that reloads its configuration
License: Apache-2.0

%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
# The oldest rpm that Salt supports reads neither zstd nor newer digests of the payload.
%global _binary_payload w9.gzdio

%description
saltern takes the place of salt-master. Stock Salt minions and commands work
with it unchanged, and its settings change while it runs, with no message lost.

%install
cp -a %{staged}/. %{buildroot}

# The service is neither enabled nor started: that would take the ports from a running salt-master.
%post
/usr/share/saltern/fit-unit
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || true
  if [ "$1" -gt 1 ] && systemctl is-active --quiet saltern.service; then
    saltern upgrade || echo "The old master serves on. Mend that and run 'saltern upgrade', or restart it." >&2
  fi
fi

%preun
if [ "$1" -eq 0 ]; then
  if [ -d /run/systemd/system ]; then
    systemctl stop saltern.socket saltern.service || true
    systemctl disable saltern.socket saltern.service || true
  fi
  /usr/share/saltern/fit-unit remove
fi

%files
%defattr(-,root,root,-)
%dir /etc/saltern
%config(noreplace) /etc/saltern/logrotate
/usr/bin/saltern
/usr/lib/systemd/system/saltern.*
/usr/share/saltern
/usr/share/bash-completion/completions/saltern
/usr/share/fish/vendor_completions.d/saltern.fish
/usr/share/zsh/vendor-completions/_saltern
%doc /usr/share/doc/saltern
%doc /usr/share/man/man8/saltern.8.gz
