//! A simulated minion's requests, with the timeouts and retries of its profile.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use saltern_client::minion::{Minion, SignIn};
use saltern_client::socket::Socket;
use saltern_common::zmtp::SocketType;
use saltern_common::{Map, Value};
use tokio::time::timeout;

use super::Profile;
use super::simulated::SimulatedMinion;

const TRIES: u32 = 3;
/// This is just under the socket's own limit, so that it is the one that ends the wait.
const REQUEST_TIMEOUT: Duration = Duration::from_millis(59_900);
/// A stock minion draws the timeout of a return from this many whole seconds on.
const LEAST_RETURN_SECONDS: u32 = 5;
const RETURN_TIMEOUTS: u32 = 6;

pub(super) struct Channel<'a> {
    minion: &'a SimulatedMinion,
    pub(super) client: Minion,
}

impl<'a> Channel<'a> {
    pub(super) async fn connect(minion: &'a SimulatedMinion) -> Result<Self> {
        let client = Minion::connect(minion.address(), &minion.id, &minion.identity).await?;
        Ok(Self { minion, client })
    }

    /// Signs in. A refusal is an error, so the result is either `Accepted` or `Pending`.
    pub(super) async fn sign_in(&mut self) -> Result<SignIn> {
        let answer = self.client.sign_in(Map::new()).await?;
        ensure!(answer != SignIn::Refused, "its key is rejected or denied");
        if answer == SignIn::Accepted {
            self.minion.tally.sign_ins.increment();
        }
        Ok(answer)
    }

    pub(super) async fn request(&mut self, command: &str, fields: Map) -> Result<Value> {
        match self.try_request(command, fields, REQUEST_TIMEOUT).await? {
            Some(answer) => Ok(answer),
            None => bail!("the master did not answer {command} in {TRIES} tries"),
        }
    }

    /// Returns whether the master acknowledged the return before the minion gave up on it.
    pub(super) async fn send_return(&mut self, fields: Map) -> Result<bool> {
        let seconds = LEAST_RETURN_SECONDS + self.minion.number % RETURN_TIMEOUTS;
        let patience = Duration::from_secs(seconds.into());
        Ok(self.try_request("_return", fields, patience).await?.is_some())
    }

    async fn try_request(
        &mut self,
        command: &str,
        fields: Map,
        patience: Duration,
    ) -> Result<Option<Value>> {
        let load = self.client.load(command, fields)?;
        let answer = match self.minion.profile {
            _ if self.minion.roams => self.send_to_any(&load, patience).await?,
            Profile::Small | Profile::Demo => Some(self.client.send(&load).await?),
            Profile::Real => self.send_with_retries(&load, patience).await?,
        };
        if let Some(answer) = &answer {
            ensure!(answer.as_str() != Some(""), "the master failed at {command}");
            self.minion.tally.requests.increment();
        }
        Ok(answer)
    }

    pub(super) async fn reconnect(&mut self) -> Result<()> {
        self.client.socket = self.minion.move_on(None, SocketType::Req).await?;
        Ok(())
    }

    /// A request that a master leaves unanswered as it stops is sent again to another.
    async fn send_to_any(&mut self, load: &Map, patience: Duration) -> Result<Option<Value>> {
        for _ in 0..TRIES {
            if let Ok(Ok(answer)) = timeout(patience, self.client.send(load)).await {
                return Ok(Some(answer));
            }
            self.minion.tally.timeouts.increment();
            self.reconnect().await?;
        }
        Ok(None)
    }

    /// Like a stock minion, this hangs up at each timeout, and tries again on a new connection.
    async fn send_with_retries(&mut self, load: &Map, patience: Duration) -> Result<Option<Value>> {
        for _ in 0..TRIES {
            if let Ok(answer) = timeout(patience, self.client.send(load)).await {
                return answer.map(Some);
            }
            self.minion.tally.timeouts.increment();
            self.client.socket = Socket::connect(self.minion.address(), SocketType::Req).await?;
        }
        Ok(None)
    }
}
