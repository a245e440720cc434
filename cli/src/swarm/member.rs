//! One simulated minion.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, ensure};
use saltern_common::target::{Dialect, Nodegroups, Subject, Target};
use saltern_common::{Map, Value, map, probe, python};
use tokio::time::sleep;

use super::{EDITION_GROUP, Stop, Tally};
use crate::client::minion::{Identity, Minion, SignIn, Subscription};

const RETRY: Duration = Duration::from_millis(500);
/// Pillar costs RSA on both sides, so it is asked for less often.
const REQUESTS_PER_PILLAR: u32 = 16;

pub(super) struct Member {
    pub(super) id: String,
    pub(super) number: u32,
    pub(super) address: SocketAddr,
    pub(super) identity: Arc<Identity>,
    pub(super) busy: Option<Duration>,
    pub(super) tally: Arc<Tally>,
}

struct Running<'a> {
    member: &'a Member,
    minion: Minion,
    grains: Value,
    pillar: Value,
}

impl Member {
    pub(super) async fn live(self, stop: Stop) {
        while !stop.is_asked() {
            if let Err(error) = self.connect_and_serve(&stop).await {
                self.tally.failures.add();
                self.tally.first_failure.get_or_init(|| format!("{}: {error:#}", self.id));
                sleep(RETRY).await;
            }
        }
    }

    async fn connect_and_serve(&self, stop: &Stop) -> Result<()> {
        let grains = map! { "id" => &self.id, "os" => "Simulated", "number" => self.number, "ipv4" => Value::from_iter(["127.0.0.1"]) };
        let minion = Minion::connect(self.address, &self.id, &self.identity).await?;
        let mut running =
            Running { member: self, minion, grains: grains.into(), pillar: Value::Nil };
        while !running.sign_in().await? {
            if stop.is_asked() {
                return Ok(());
            }
            sleep(RETRY).await;
        }
        let mut jobs = running.minion.subscribe("").await?;
        running.refresh_pillar().await?;
        running
            .request(
                "_minion_event",
                map! { "tag" => format!("salt/minion/{}/start", self.id), "data" => "started" },
            )
            .await?;
        self.tally.started.add();

        for turn in self.number.. {
            let pause = async {
                if let Some(pause) = self.busy {
                    sleep(pause).await
                } else {
                    std::future::pending().await
                }
            };
            tokio::select! {
                biased;
                () = stop.asked() => break,
                frame = jobs.socket.receive() => running.take_job(&mut jobs, &frame?).await?,
                () = pause => if turn.is_multiple_of(REQUESTS_PER_PILLAR) { running.refresh_pillar().await? } else { running.check_edition().await? },
            }
        }
        Ok(())
    }
}

impl Running<'_> {
    async fn sign_in(&mut self) -> Result<bool> {
        let answer = self.minion.sign_in(Map::new()).await?;
        ensure!(answer != SignIn::Refused, "its key is rejected or denied");
        if answer == SignIn::Accepted {
            self.member.tally.sign_ins.add();
        }
        Ok(answer == SignIn::Accepted)
    }

    async fn request(&mut self, command: &str, fields: Map) -> Result<Value> {
        let answer = self.minion.request(command, fields).await?;
        ensure!(answer.as_str() != Some(""), "the master failed at {command}");
        self.member.tally.requests.add();
        Ok(answer)
    }

    async fn refresh_pillar(&mut self) -> Result<()> {
        self.pillar =
            self.request("_pillar", map! { "grains" => &self.grains, "ver" => "2" }).await?;
        Ok(())
    }

    async fn check_edition(&mut self) -> Result<()> {
        let expected = self.member.tally.edition.load(Ordering::SeqCst);
        let options = self.request("_master_opts", Map::new()).await?;
        let group = options.field("nodegroups").field(EDITION_GROUP);
        let name = group.as_list().and_then(<[Value]>::first).unwrap_or(group).as_str();
        if name.and_then(|name| name.strip_prefix("edition-")?.parse::<u64>().ok()).unwrap_or(0)
            < expected
        {
            self.member.tally.stale_answers.add();
        }
        Ok(())
    }

    async fn take_job(&mut self, jobs: &mut Subscription, frame: &[u8]) -> Result<()> {
        let job = match jobs.open(frame) {
            Ok(job) => job,
            // The publish key has been rotated.
            Err(_) => {
                self.sign_in().await?;
                jobs.renew(self.minion.session()?);
                jobs.open(frame)?
            }
        };
        let nodegroups = Nodegroups::default();
        let dialect = Dialect {
            delimiter: job.text("delimiter").unwrap_or(":"),
            ..Dialect::new(&nodegroups)
        };
        if !Target::parse(job.text("tgt_type").unwrap_or("glob"), job.field("tgt"), dialect)
            .is_ok_and(|target| target.matches(self))
        {
            return Ok(());
        }
        let tally = Some(&self.member.tally).filter(|_| !probe::is_one(&job));
        tally.inspect(|tally| tally.jobs.add());
        let result = self.execute(job.text("fun").unwrap_or_default(), job.field("arg")).await?;
        let mut fields = map! { "success" => result.is_some(), "retcode" => i32::from(result.is_none()), "fun_args" => job.field("arg") };
        fields.set(
            "return",
            result.unwrap_or_else(|| {
                format!("a simulated minion has no {}", python::str(job.field("fun"))).into()
            }),
        );
        fields.extend(job.pick(&["jid", "fun", "user"]));
        self.request("_return", fields).await?;
        tally.inspect(|tally| tally.returns.add());
        Ok(())
    }

    async fn execute(&mut self, function: &str, arguments: &Value) -> Result<Option<Value>> {
        if matches!(function, "pillar.items" | "saltutil.refresh_pillar") {
            self.refresh_pillar().await?;
        }
        Ok(match function {
            "test.ping" | "saltutil.refresh_pillar" => Some(true.into()),
            "test.echo" => arguments.as_list().and_then(<[Value]>::first).cloned(),
            "test.arg" => Some(arguments.clone()),
            "grains.items" => Some(self.grains.clone()),
            "pillar.items" => Some(self.pillar.clone()),
            "saltutil.find_job" => Some(Map::new().into()),
            _ => None,
        })
    }
}

impl Subject for Running<'_> {
    fn id(&self) -> &str {
        &self.member.id
    }

    fn grains(&self) -> &Value {
        &self.grains
    }

    fn pillar(&self) -> &Value {
        &self.pillar
    }
}
