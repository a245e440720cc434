//! Questions for the plug-in host. A handler that asks one fails with [`Deferred`], and is run
//! again from the start when the answer has come.

use anyhow::{Result, anyhow, ensure};
use saltern_common::ipc::{Answer, Call, CallKind, Question};
use saltern_common::{Map, Value, msgpack};
use saltern_config::NO_PYTHON;

use crate::context::{Context, Deferred};

impl Context<'_> {
    /// Returns the answer of this generation's host. That of an earlier host does not count, since
    /// its rules may have been revoked. `topic` tells the questions of one request apart.
    pub(crate) fn ask_host(
        &self,
        kind: CallKind,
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
        Err(self.question(kind, topic, function, arguments).into())
    }

    /// Returns the failure that has the master ask this.
    pub(crate) fn question(
        &self,
        kind: CallKind,
        topic: &str,
        function: &str,
        arguments: &Map,
    ) -> Deferred {
        Deferred::UntilAnswered(Question {
            topic: topic.into(),
            call: Call::new(function, arguments),
            errand: kind,
            host_generation: self.snapshot.host_generation,
        })
    }

    /// Returns the answer of any host. Work that is finished counts, even if there has been a
    /// reload since it began.
    pub(crate) fn earlier_answer(&self, topic: &str) -> Option<Result<Value>> {
        self.answers.get(topic).map(read)
    }
}

fn read(answer: &Answer) -> Result<Value> {
    let packed = answer.result.as_ref().map_err(|cause| anyhow!("in Python: {cause}"))?;
    Ok(msgpack::decode(packed)?)
}
