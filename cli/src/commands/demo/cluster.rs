//! `saltern demo --cluster`: three masters on one etcd, a step-down and a leave under traffic.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::{self, Child, Stdio};
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Result, bail};
use saltern_client::control::Control;
use saltern_common::ipc::Notice;
use saltern_common::{Value, crypto, map};
use saltern_protocol::{
    ClientSettings, ClusterMembers, Command, MasterVerdict, MemberList, Presence, Selection,
    StepDown,
};
use serde_json::json;
use tempfile::TempDir;

use super::scratch::{ScratchMaster, free_ports};
use super::{MINIONS, PREFIX, TRAFFIC_TIME, print_heading, report_losses, wait_for};
use crate::commands::cluster::list;
use crate::output::Output;
use crate::swarm::{JobTraffic, Plan, Swarm};

const NAMES: [&str; 3] = ["m1", "m2", "m3"];
const NO_ETCD: &str = "this demo needs `etcd` on the PATH; on Debian and Ubuntu, `apt install \
    etcd-server` brings it, and https://etcd.io has it for other systems";

/// Dropping this kills etcd, and then removes its directory.
struct ScratchEtcd {
    process: Child,
    url: String,
    dir: TempDir,
}

pub(super) fn run(output: &Output) -> Result<bool> {
    let [etcd_port, peer_port, publish_port, request_port, link_port] = free_ports()?;
    let etcd = ScratchEtcd::start(etcd_port, peer_port)?;
    let secret_file = etcd.dir.path().join("secret");
    fs::write(&secret_file, crypto::nonce()?)?;

    let mut masters = Vec::new();
    let mut addresses = Vec::new();
    for (name, number) in NAMES.into_iter().zip(1..) {
        let host = Ipv4Addr::new(127, 0, 0, number);
        let cluster = map! {
            "name" => name,
            "etcd" => Value::from_iter([&etcd.url]),
            "listen" => format!("{host}:{link_port}"),
            "secret_file" => &*secret_file.to_string_lossy(),
        };
        let master = ScratchMaster::start_with(map! {
            "interface" => host.to_string(),
            "publish_port" => publish_port,
            "ret_port" => request_port,
            "saltern" => map! { "cluster" => cluster },
        })?;
        wait_for(name, || {
            Control::connect(master.dir()).ok()?.ask::<ClientSettings>(&Command::Site {}).ok()
        })?;
        masters.push(master);
        addresses.push(SocketAddr::from((host, request_port)));
    }
    let dir = masters[0].dir();
    let mut control = Control::connect(dir)?;
    let settings: ClientSettings = control.ask(&Command::Site {})?;
    let plan = Plan { minions: MINIONS, prefix: PREFIX.into(), busy: None };
    let swarm = Swarm::start_roaming(&settings, addresses, plan)?;
    wait_for("the minions", || {
        count_alive(&mut control).filter(|alive| *alive == MINIONS as usize)
    })?;
    let traffic = JobTraffic::start(&settings);
    output.line(format!(
        "Three masters share {MINIONS} simulated minions, and m1 keeps sending jobs."
    ));
    show(dir, output)?;

    print_heading("saltern cluster step-down", output);
    let began = Instant::now();
    let step_down: StepDown = control.ask(&Command::ClusterStepDown {})?;
    let milliseconds = began.elapsed().as_millis();
    output.line(format!("{} leads, after {milliseconds} ms.", step_down.leader));

    print_heading("saltern cluster leave m2 --reason reboot", output);
    let notice = Notice { reason: Some("reboot".into()), ..Notice::default() };
    let leave = Command::ClusterLeave { name: Some("m2".into()), notice, force: false };
    let verdict: MasterVerdict = control.ask(&leave)?;
    show(dir, output)?;

    let jobs = traffic.stop()?;
    let tally = swarm.stop()?;
    let cluster: ClusterMembers = control.ask(&Command::ClusterMembers {})?;
    let is_ok = report_losses(&jobs, &tally, output)
        && verdict.member.status == Presence::Leaving
        && cluster.leader.is_some_and(|leader| leader != "m2");
    output
        .document(&json!({ "ok": is_ok, "swarm": &*tally, "jobs": jobs, "step_down": step_down }));
    Ok(is_ok)
}

fn count_alive(control: &mut Control) -> Option<usize> {
    let alive = Command::Members { selection: Selection::default(), status: vec![Presence::Alive] };
    Some(control.ask::<MemberList>(&alive).ok()?.members.len())
}

fn show(dir: &Path, output: &Output) -> Result<()> {
    thread::sleep(TRAFFIC_TIME);
    if !output.is_json {
        list(dir, output)?;
    }
    Ok(())
}

impl ScratchEtcd {
    fn start(client_port: u16, peer_port: u16) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("saltern-").tempdir()?;
        let url = format!("http://127.0.0.1:{client_port}");
        let peer_url = format!("http://127.0.0.1:{peer_port}");
        let started = process::Command::new("etcd")
            .arg("--data-dir")
            .arg(dir.path().join("data"))
            .args(["--listen-client-urls", &url, "--advertise-client-urls", &url])
            .args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url])
            .args(["--initial-cluster", &format!("default={peer_url}")])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        match started {
            Err(error) if error.kind() == ErrorKind::NotFound => bail!(NO_ETCD),
            process => Ok(Self { process: process?, url, dir }),
        }
    }
}

impl Drop for ScratchEtcd {
    fn drop(&mut self) {
        if self.process.kill().is_ok() {
            let _ = self.process.wait();
        }
    }
}
