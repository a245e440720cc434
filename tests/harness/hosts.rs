//! Several hosts on one machine: network namespaces on a bridge, with no way out.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::process::Command;

use nix::sched::{CloneFlags, setns, unshare};

use crate::{locate, run};

/// The thread that makes this, and all that it starts, is on the bridge until this is dropped.
pub struct Hosts {
    outside: File,
    namespaces: Vec<File>,
}

fn own_namespace() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

fn ip(arguments: &str) {
    run(Command::new(locate("ip").unwrap()).args(arguments.split(' '))).ok();
}

impl Hosts {
    pub fn new(count: usize) -> Self {
        let outside = own_namespace();
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        for step in ["link set lo up", "link add net type bridge", "link set net up"] {
            ip(step);
        }
        ip("address add 10.77.0.254/24 dev net");
        let create = || {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            own_namespace()
        };
        let namespaces = (0..count).map(|_| std::thread::spawn(create).join().unwrap()).collect();
        let hosts = Self { outside, namespaces };
        for (host, namespace) in hosts.namespaces.iter().enumerate() {
            let path = format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd());
            ip(&format!("link add port{host} type veth peer name eth0 netns {path}"));
            ip(&format!("link set port{host} master net up"));
            hosts.on(host, || {
                ip("link set lo up");
                ip(&format!("address add {}/24 dev eth0", Self::address(host)));
                ip("link set eth0 up");
            });
        }
        hosts
    }

    pub fn address(host: usize) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, 0, host as u8 + 1)
    }

    /// Whatever `work` starts runs on that host.
    pub fn on<T: Send>(&self, host: usize, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            setns(&self.namespaces[host], CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    /// Makes every packet between `host` and each of `others` vanish.
    pub fn cut(&self, host: usize, others: &[usize]) {
        for &other in others.iter().filter(|other| **other != host) {
            for [from, to] in [[host, other], [other, host]] {
                let to = Self::address(to);
                let nowhere = format!("neigh replace {to} lladdr 02:00:00:00:00:01 dev eth0");
                self.on(from, || ip(&nowhere));
            }
        }
    }

    /// Makes every packet to and from the host vanish, including those of the minions.
    pub fn unplug(&self, host: usize) {
        ip(&format!("link set port{host} nomaster"));
    }

    pub fn heal(&self) {
        for host in 0..self.namespaces.len() {
            ip(&format!("link set port{host} master net"));
            self.on(host, || ip("neigh flush dev eth0 nud all"));
        }
        ip("neigh flush dev net");
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        setns(&self.outside, CloneFlags::CLONE_NEWNET).unwrap();
    }
}
