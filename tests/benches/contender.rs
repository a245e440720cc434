//! saltern and the stock masters, each on the same site.

use std::time::Duration;

use indoc::indoc;
use saltern::client::socket::Socket;
use saltern_common::zmtp::SocketType;
use saltern_common::{Map, map};
use saltern_tests::{Daemon, Site, Stock, block_on, identity};

#[derive(Clone, Copy)]
pub(crate) enum Contender {
    Saltern,
    Stock(Stock),
}

pub(crate) fn file_request() -> Map {
    map! { "path" => "motd", "saltenv" => "base" }
}

impl Contender {
    pub(crate) const ALL: [Self; 3] =
        [Self::Saltern, Self::Stock(Stock::V3006), Self::Stock(Stock::V3008)];

    pub(crate) fn name(self) -> String {
        match self {
            Self::Saltern => "saltern".into(),
            Self::Stock(stock) => format!("Salt {}", stock.series),
        }
    }

    /// Makes a site with five workers, one file, and a pillar of three Jinja files that differs
    /// for each minion.
    pub(crate) fn site(self, settings: &str) -> Site {
        let stock = if let Self::Stock(stock) = self { stock } else { Stock::V3006 };
        let site = stock.site(&format!("worker_threads: 5\nauto_accept: true\n{settings}"));
        site.write("pki/master.pub", &identity(2).public_pem);
        site.write("states/motd", &"Welcome.\n".repeat(200));
        site.write("pillar/top.sls", "base: {'*': [host, users, app]}");
        site.write(
            "pillar/host.sls",
            indoc! {"
                host:
                  name: {{ grains['id'] }}
                  rack: {{ grains['number'] % 40 }}
            "},
        );
        site.write(
            "pillar/users.sls",
            indoc! {"
                users:
                {% for n in range(10) %}
                  user{{ n }}: {uid: {{ 1000 + n }}, home: /home/{{ grains['id'] }}/{{ n }}}
                {% endfor %}
            "},
        );
        site.write(
            "pillar/app.sls",
            indoc! {"
                {% set port = 8000 + grains['number'] %}
                app:
                  port: {{ port }}
                  tier: {{ 'even' if port % 2 == 0 else 'odd' }}
            "},
        );
        site
    }

    /// Starts the master, and returns as soon as it has answered one request.
    pub(crate) fn start(self, site: &Site) -> Daemon {
        self.start_with(site, &[])
    }

    /// Does the same, with these variables in the master's environment.
    pub(crate) fn start_with(self, site: &Site, variables: &[(&str, String)]) -> Daemon {
        let mut command = match self {
            Self::Saltern => site.command(&["master"]),
            Self::Stock(stock) => {
                let mut command = stock.command("salt-master");
                command.arg("-c").arg(site.path("etc"));
                command
            }
        };
        command.envs(variables.iter().cloned());
        let mut master = Daemon::start(&mut command, &site.path("master.out"));
        let ping = map! { "enc" => "clear", "version" => 3, "load" => map! { "cmd" => "ping" } };
        let ask = || async {
            Socket::connect(site.request_address(), SocketType::Req).await?.request(&ping).await
        };
        while block_on(ask()).is_err() {
            assert!(master.is_running());
            std::thread::sleep(Duration::from_millis(1));
        }
        master
    }
}
