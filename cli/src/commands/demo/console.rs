//! Sets the scene for the console of `demo --keep`, and returns its address.

use std::fs;

use anyhow::{Result, ensure};
use saltern_client::block_on;
use saltern_client::control::Control;
use saltern_client::publisher::{Job, Publisher};
use saltern_common::crypto::PrivateKey;
use saltern_common::ipc::Notice;
use saltern_common::{MinionId, Value};
use saltern_protocol::{ClientSettings, Command, NewToken, Outcome, ReloadReport, Role};
use saltern_store::{KeyState, KeyStore};

use super::scratch::{ScratchMaster, free_ports};
use super::{MINIONS, PREFIX};

const TOKEN_SECONDS: f64 = 86400.0;
const LEAVE_SECONDS: f64 = 3600.0;
const RACK_SIZE: u32 = 13;

pub(super) fn set_scene(master: &ScratchMaster, control: &mut Control) -> Result<String> {
    let [port] = free_ports()?;
    fs::write(master.dir().join("master.d/console.conf"), settings(port))?;
    let report: ReloadReport = control.ask(&Command::Reload { dry_run: false })?;
    ensure!(report.result == Outcome::Applied, "the console cannot start: {:?}", report.errors);

    for number in 1..=MINIONS {
        let tags = [("rack".into(), (1 + number / RACK_SIZE).to_string())].into();
        control.ask::<serde_json::Value>(&Command::MemberTag {
            id: format!("{PREFIX}{number}"),
            tags,
        })?;
    }
    let notice = Notice {
        seconds: Some(LEAVE_SECONDS),
        reason: Some("new kernel".into()),
        permanent: false,
    };
    let leave = Command::MemberLeave { id: format!("{PREFIX}21"), notice, force: false };
    control.ask::<serde_json::Value>(&leave)?;

    let client: ClientSettings = control.ask(&Command::Site {})?;
    let pem = PrivateKey::generate(2048)?.public_pem()?;
    KeyStore::new(&client.pki_dir).add(KeyState::Pending, &MinionId::parse("newcomer")?, &pem)?;
    let highstate = Job {
        kind: "glob",
        target: Value::from("*"),
        function: "state.apply".into(),
        arguments: Vec::new(),
    };
    block_on(async { Publisher::connect(&client).await?.publish(highstate).await })?;

    let create = Command::TokenCreate {
        name: "demo".into(),
        role: Role::Admin,
        seconds: Some(TOKEN_SECONDS),
    };
    let NewToken { token, .. } = control.ask(&create)?;
    Ok(format!("http://127.0.0.1:{port}/#token={token}"))
}

fn settings(port: u16) -> String {
    format!(
        "\
nodegroups:
  app: 'E@{PREFIX}[123].'
  db: 'E@{PREFIX}4.'
saltern:
  http: {{listen: '127.0.0.1:{port}'}}
  availability:
    db: {{min_alive: 9}}
  services:
    nginx: {{target: N@web, command: nginx -s reload, change_mode: reload}}
"
    )
}
