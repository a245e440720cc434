//! Questions for the plug-in host. A handler that asks one fails with [`Deferred`], and is run again
//! from the start when the answer has come.

use anyhow::{Result, anyhow, ensure};
use saltern_common::ipc::{Answer, Call, Errand, Question};
use saltern_common::{Map, Value, msgpack};
use saltern_config::NO_PYTHON;

use crate::context::{Context, Deferred};

impl Context<'_> {
    /// The answer of this generation's host, and of no earlier one's: its rules may have been revoked.
    pub(crate) fn ask_host(
        &self,
        errand: Errand,
        topic: &str,
        function: &str,
        arguments: &Map,
    ) -> Result<Value> {
        let host_generation = self.snapshot.host_generation;
        if let Some(answer) =
            self.answers.get(topic).filter(|answer| answer.host_generation == host_generation)
        {
            return read(answer);
        }
        ensure!(self.config.saltern.python.is_some(), "it {NO_PYTHON}");
        Err(Deferred::UntilAnswered(Question {
            topic: topic.into(),
            call: Call::new(function, arguments),
            errand,
            host_generation,
        })
        .into())
    }

    /// For work that is finished, even if there has been a reload since it began.
    pub(crate) fn earlier_answer(&self, topic: &str) -> Option<Result<Value>> {
        self.answers.get(topic).map(read)
    }
}

fn read(answer: &Answer) -> Result<Value> {
    Ok(msgpack::decode(answer.result.as_ref().map_err(|cause| anyhow!("in Python: {cause}"))?)?)
}
