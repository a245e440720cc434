//! The functions that a simulated minion can run.

use std::time::Duration;

use anyhow::Result;
use saltern_common::{Map, Value, map, msgpack, python};
use tokio::time::sleep;

use super::minion::{Connected, lacks};
use super::{Profile, highstate, scenery};

/// A real swarm keeps only the pillar keys up to this size, since it runs in one process.
const KEPT_PILLAR_BYTES: usize = 1000;
const LONGEST_TEXT: usize = 32 << 20;

impl Connected<'_> {
    /// Returns the function's result, or `None` if a simulated minion cannot run it.
    pub(super) async fn execute(
        &mut self,
        function: &str,
        arguments: &Value,
    ) -> Result<Option<Value>> {
        let first = arguments.as_list().and_then(<[Value]>::first);
        Ok(match function {
            "test.ping" => Some(true.into()),
            "test.echo" => first.cloned(),
            "test.arg" => Some(arguments.clone()),
            "grains.items" => Some(self.grains.clone()),
            "pillar.items" => Some(self.refresh_pillar().await?),
            "saltutil.refresh_pillar" => self.refresh_pillar().await.map(|_| Some(true.into()))?,
            "saltutil.find_job" => Some(Map::new().into()),
            _ if self.minion.profile == Profile::Demo => self.execute_demo(function),
            _ if self.minion.profile == Profile::Real || self.minion.roams => {
                Box::pin(self.execute_real(function, first.unwrap_or(&Value::Nil))).await?
            }
            _ => None,
        })
    }

    fn execute_demo(&mut self, function: &str) -> Option<Value> {
        let number = self.minion.number;
        match function {
            "state.apply" | "state.highstate" => Some(scenery::highstate(number)),
            "saltern_service.check" => {
                Some(scenery::check(scenery::is_current(number, self.turns)))
            }
            "saltern_service.turn" => {
                self.turns += 1;
                Some(scenery::turn(number, self.turns))
            }
            _ => None,
        }
    }

    async fn execute_real(&mut self, function: &str, argument: &Value) -> Result<Option<Value>> {
        Ok(match function {
            "state.apply" | "state.highstate" => {
                self.refresh_pillar().await?;
                Some(highstate::run(&mut self.channel, &mut self.files, self.minion.number).await?)
            }
            "test.sleep" => {
                let seconds = python::str(argument).parse().unwrap_or(f64::NAN);
                let Ok(pause) = Duration::try_from_secs_f64(seconds) else { return Ok(None) };
                sleep(pause).await;
                Some(true.into())
            }
            "test.rand_str" => {
                let size = argument.as_int::<usize>().filter(|size| *size <= LONGEST_TEXT);
                size.map(|size| "x".repeat(size).into())
            }
            "saltern_service.check" | "saltern_service.check_v2" => {
                Some(map! { "outcome" => "current", "revision" => "simulated" }.into())
            }
            "saltern_service.turn" => {
                Some(self.take_turn(argument.field("definition").field("job")).await?)
            }
            _ => None,
        })
    }

    /// Runs the job of a rollout, and reports as the minion extension does.
    async fn take_turn(&mut self, job: &Value) -> Result<Value> {
        let function = python::str(job.field("fun"));
        let report = match Box::pin(self.execute(&function, job.field("arg"))).await? {
            Some(result) => map! { "outcome" => "healthy", "reason" => "", "return" => result },
            None => {
                map! { "outcome" => "failed", "untouched" => true, "reason" => lacks(&function) }
            }
        };
        Ok(report.into())
    }

    pub(super) async fn refresh_pillar(&mut self) -> Result<Value> {
        let fields = map! { "grains" => &self.grains, "ver" => "2" };
        let pillar = self.channel.request("_pillar", fields).await?;
        self.pillar = match (self.minion.profile, &pillar) {
            (Profile::Real, Value::Map(whole)) => {
                let small = whole
                    .iter()
                    .filter(|(_, value)| msgpack::encode(value).len() <= KEPT_PILLAR_BYTES);
                Value::Map(small.map(|(key, value)| (key.clone(), value.clone())).collect())
            }
            _ => pillar.clone(),
        };
        Ok(pillar)
    }
}
