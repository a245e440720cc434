//! The sites of several masters, with a real etcd and a real haproxy.

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;
use std::sync::Mutex;

use indoc::formatdoc;
use nix::sys::signal::Signal;
use saltern_common::lock;
use serde_json::Value as Json;

use crate::{
    Daemon, Hosts, Master, Ran, Site, has, locate, repository, run, signal, wait_for, wait_until,
};

const HEALTH_PORT: u16 = 24508;

/// The masters are named `m0`, `m1` and so on. The first has a master key, and the others have
/// none.
pub struct Cluster {
    etcd: Vec<Mutex<Option<Daemon>>>,
    pub sites: Vec<Site>,
    /// This has the files that are no master's, and the address of the load balancer.
    pub front: Site,
    /// The first hosts have a master each, and the others a member of etcd.
    pub hosts: Option<Hosts>,
}

/// Returns the first block of code in `docs/cluster.md` that has `text`.
pub fn from_manual(text: &str) -> String {
    let page = fs::read_to_string(repository().join("docs/cluster.md")).unwrap();
    let block = page.split("```").skip(1).step_by(2).find(|block| block.contains(text)).unwrap();
    block.split_once('\n').unwrap().1.into()
}

impl Cluster {
    /// Makes masters on loopback, with one member of etcd. Returns `None` if there is no etcd.
    pub fn new(masters: usize, site: impl Fn() -> Site) -> Option<Self> {
        has(&["etcd", "etcdctl"]).then(|| Self::assemble(masters, 1, None, site))
    }

    /// Makes three masters and three members of etcd, each on a host of its own, with TLS.
    pub fn on_hosts(site: impl Fn() -> Site) -> Option<Self> {
        let needs = ["root", "ip", "etcd", "etcdctl", "haproxy", "openssl"];
        has(&needs).then(|| Self::assemble(3, 3, Some(Hosts::new(6)), site))
    }

    fn assemble(
        masters: usize,
        etcd: usize,
        hosts: Option<Hosts>,
        site: impl Fn() -> Site,
    ) -> Self {
        let mut cluster = Self {
            etcd: (0..etcd).map(|_| Mutex::default()).collect(),
            sites: (0..masters).map(|_| site()).collect(),
            front: Site::new(""),
            hosts,
        };
        if cluster.hosts.is_some() {
            cluster.make_certificate();
            for (host, site) in cluster.sites.iter_mut().enumerate() {
                site.host = Hosts::address(host);
                site.configure("");
            }
        }
        cluster.front.write("secret", "what the masters of one test have in common\n");
        for member in 0..etcd {
            cluster.spawn_etcd(member);
        }
        for (index, site) in cluster.sites.iter().enumerate() {
            if index > 0 {
                fs::remove_file(site.path("pki/master.pem")).unwrap();
            }
            site.write("etc/master.d/cluster.conf", &cluster.settings_of(index));
        }
        cluster.wait_for_etcd();
        cluster
    }

    fn settings_of(&self, index: usize) -> String {
        let urls: Vec<_> = (0..self.etcd.len()).map(|member| self.etcd_url(member)).collect();
        let front = self.front.expand("$ROOT");
        let tls = format!("{{ca: {front}/cert.pem, cert: {front}/cert.pem, key: {front}/key.pem}}");
        let tls = if self.hosts.is_some() { &tls } else { "{}" };
        formatdoc! {"
            saltern:
              metrics: '$HOST:{HEALTH_PORT}'
              cluster:
                name: m{index}
                etcd: {urls:?}
                tls: {tls}
                listen: $HOST:24507
                secret_file: {front}/secret
        "}
    }

    /// Gives every master these settings, in place of those of an earlier call.
    pub fn configure(&self, settings: &str) {
        for site in &self.sites {
            site.write("etc/master.d/test.conf", settings);
        }
    }

    /// One certificate serves as the authority, for the members, and for their clients.
    fn make_certificate(&self) {
        let members = (0..self.etcd.len()).map(|member| format!("IP:{}", self.etcd_host(member)));
        let arguments = self.front.expand(&format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
             -keyout $ROOT/key.pem -out $ROOT/cert.pem -addext subjectAltName={}",
            Vec::from_iter(members).join(",")
        ));
        run(Command::new("openssl").args(arguments.split(' '))).ok();
    }

    fn etcd_host(&self, member: usize) -> Ipv4Addr {
        if self.hosts.is_some() {
            Hosts::address(self.sites.len() + member)
        } else {
            self.front.host
        }
    }

    fn etcd_url(&self, member: usize) -> String {
        let scheme = if self.hosts.is_some() { "https" } else { "http" };
        format!("{scheme}://{}:22379", self.etcd_host(member))
    }

    fn on<T: Send>(&self, host: usize, work: impl FnOnce() -> T + Send) -> T {
        match &self.hosts {
            Some(hosts) => hosts.on(host, work),
            None => work(),
        }
    }

    /// Starts a member of etcd on the data that it had, without waiting for it.
    pub fn spawn_etcd(&self, member: usize) {
        let peer_url = |member| format!("http://{}:22380", self.etcd_host(member));
        let all = (0..self.etcd.len()).map(|member| format!("e{member}={}", peer_url(member)));
        let [clients, peers] = [self.etcd_url(member), peer_url(member)];
        let mut arguments = format!(
            "--name e{member} --data-dir $ROOT/etcd{member} --pre-vote --enable-grpc-gateway=false \
             --listen-client-urls {clients} --advertise-client-urls {clients} \
             --listen-peer-urls {peers} --initial-advertise-peer-urls {peers} --initial-cluster {}",
            Vec::from_iter(all).join(",")
        );
        if self.hosts.is_some() {
            arguments += " --cert-file $ROOT/cert.pem --key-file $ROOT/key.pem \
                --trusted-ca-file $ROOT/cert.pem --client-cert-auth";
        }
        let mut command = Command::new("etcd");
        command.args(self.front.expand(&arguments).split(' '));
        let output = self.front.path(&format!("etcd{member}.out"));
        let daemon = self.on(self.sites.len() + member, || Daemon::start(&mut command, &output));
        *lock(&self.etcd[member]) = Some(daemon);
    }

    pub fn kill_etcd(&self, member: usize) {
        lock(&self.etcd[member]).take();
    }

    pub fn signal_etcd(&self, member: usize, how: Signal) {
        signal(self.etcd_pid(member), how);
    }

    pub fn etcd_pid(&self, member: usize) -> i32 {
        lock(&self.etcd[member]).as_ref().unwrap().pid()
    }

    pub fn etcdctl(&self, arguments: &[&str]) -> Ran {
        let urls: Vec<_> = (0..self.etcd.len()).map(|member| self.etcd_url(member)).collect();
        let mut command = Command::new("etcdctl");
        command.env_clear().args(["--dial-timeout=1s", "--endpoints", &urls.join(",")]);
        if self.hosts.is_some() {
            let files = "--cacert $ROOT/cert.pem --cert $ROOT/cert.pem --key $ROOT/key.pem";
            command.args(self.front.expand(files).split(' '));
        }
        run(command.args(arguments))
    }

    fn wait_for_etcd(&self) {
        wait_until("etcd to answer", || self.etcdctl(&["get", "nothing"]).code == 0);
    }

    /// Starts a master in such a way that it can be upgraded.
    pub fn start(&self, index: usize) -> Master<'_> {
        let site = &self.sites[index];
        self.on(index, || site.start_installed())
    }

    /// Starts the first masters, and waits until they are one cluster with a leader.
    pub fn start_all<const N: usize>(&self) -> [Master<'_>; N] {
        let masters = std::array::from_fn(|index| self.start(index));
        self.settle(&Vec::from_iter(0..N));
        masters
    }

    /// Waits until these masters are linked, have caught up, and agree on a leader among them.
    #[track_caller]
    pub fn settle(&self, running: &[usize]) -> usize {
        let mut shown = Vec::new();
        wait_for("the masters to settle", || {
            let statuses: Vec<_> = running.iter().map(|index| self.status(*index)).collect();
            if statuses != shown {
                println!("{}", Json::from(statuses.clone()));
                shown.clone_from(&statuses);
            }
            let leader = statuses[0]["leader"].as_str()?.strip_prefix('m')?.parse().ok()?;
            let is_settled = |status: &Json| {
                status["leader"] == statuses[0]["leader"]
                    && status["linked"].as_array().unwrap().len() == running.len() - 1
                    && status["etcd_error"].is_null()
                    && status["catching_up"] == Json::Array(Vec::new())
                    && status["problems"] == Json::Array(Vec::new())
            };
            (running.contains(&leader) && statuses.iter().all(is_settled)).then_some(leader)
        })
    }

    /// Returns the cluster's part of one master's status.
    pub fn status(&self, index: usize) -> Json {
        self.sites[index].json(&["status"])["cluster"].take()
    }

    /// Returns what the master `asked` says of the master `index`.
    pub fn master(&self, asked: usize, index: usize) -> Json {
        let mut masters = self.sites[asked].json(&["cluster", "members"])["masters"].take();
        let mut masters = masters.as_array_mut().unwrap().iter_mut();
        masters
            .find(|master| master["name"] == format!("m{index}"))
            .map(Json::take)
            .unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_status(&self, asked: usize, index: usize, status: &str) {
        wait_until(&format!("m{index} to be {status}"), || {
            self.master(asked, index)["status"] == status
        });
    }

    /// Returns the status of `GET /healthz`.
    pub fn health(&self, index: usize) -> String {
        let url = format!("http://{}:{HEALTH_PORT}/healthz", self.sites[index].host);
        let arguments = ["-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}", &url];
        run(Command::new("curl").args(arguments)).out
    }

    /// Starts haproxy at the address of `front`, with the settings that the manual gives.
    pub fn balancer(&self) -> Daemon {
        let mut settings = from_manual("http-check").replace("10.0.0.10", "$HOST");
        for (index, site) in self.sites.iter().enumerate() {
            settings = settings.replace(&format!("10.0.0.{}", index + 1), &site.host.to_string());
        }
        for port in ["4505", "4506", "4508"] {
            settings = settings.replace(&format!(":{port}"), &format!(":2{port}"));
        }
        self.front.write("haproxy.cfg", &settings.replace("port 4508", "port 24508"));
        let mut command = Command::new(locate("haproxy").unwrap());
        command.arg("-f").arg(self.front.path("haproxy.cfg"));
        let balancer = Daemon::start(&mut command, &self.front.path("haproxy.out"));
        wait_until("haproxy", || {
            std::net::TcpStream::connect(self.front.request_address()).is_ok()
        });
        balancer
    }
}
