//! A client of etcd. It talks to one member at a time, and goes to the next after any failure.
//!
//! Every call has a short deadline, because a write that is sent just as etcd's leader dies would
//! hang for many seconds. A write that fails may have been applied all the same.

mod connect;
pub(crate) mod wire;

use std::error::Error;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use connect::check_tls;
use prost::Message;
use saltern_common::lock;
use saltern_config::cluster::EtcdSettings;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_stream::StreamExt;
use tokio_util::sync::CancellationToken;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::metadata::MetadataValue;
use tonic::transport::Channel;
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

/// Counts the changes to all of etcd. A key that does not exist has revision 0.
pub type Revision = i64;
pub type LeaseId = i64;

const DEADLINE: Duration = Duration::from_secs(2);
/// A lease must be renewed through another member before it runs out.
const RENEWAL_DEADLINE: Duration = Duration::from_millis(800);
const MAX_MESSAGE: usize = 256 << 20;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(pub(crate) String);

/// A handle that any thread may use. Its connections run on the runtime that it was made with.
#[derive(Clone)]
pub struct Etcd {
    runtime: Handle,
    state: Arc<Mutex<State>>,
}

struct State {
    settings: EtcdSettings,
    member: Member,
}

/// The connection that is in use.
#[derive(Clone)]
struct Member {
    index: usize,
    url: String,
    channel: Channel,
    /// This is cancelled when the client goes to another member.
    left: CancellationToken,
}

/// The changes under a prefix, as they happen.
pub(crate) struct Watch {
    etcd: Etcd,
    member: Member,
    responses: Streaming<wire::WatchResponse>,
}

impl Etcd {
    pub fn new(settings: &EtcdSettings, runtime: Handle) -> Self {
        let state =
            State { settings: settings.clone(), member: Member::new(settings, 0, &runtime) };
        Self { runtime, state: Arc::new(Mutex::new(state)) }
    }

    /// Takes up the settings of a reload.
    pub fn configure(&self, settings: &EtcdSettings) {
        let mut state = lock(&self.state);
        if state.settings != *settings {
            state.settings = settings.clone();
            state.member.left.cancel();
            state.member = Member::new(settings, 0, &self.runtime);
        }
    }

    pub async fn grant(&self, lifetime: Duration) -> Result<LeaseId, Unavailable> {
        let request = wire::LeaseGrantRequest { ttl: lifetime.as_secs() as i64 };
        let path = "/etcdserverpb.Lease/LeaseGrant";
        Ok(self.call::<_, wire::LeaseResponse>(path, request, DEADLINE).await?.id)
    }

    /// Returns whether the lease still exists.
    pub async fn renew(&self, id: LeaseId) -> Result<bool, Unavailable> {
        let path = "/etcdserverpb.Lease/LeaseKeepAlive";
        let response: wire::LeaseResponse =
            self.call(path, wire::LeaseRequest { id }, RENEWAL_DEADLINE).await?;
        Ok(response.ttl > 0)
    }

    /// Ends the lease, and deletes the keys that have it.
    pub async fn revoke(&self, id: LeaseId) -> Result<(), Unavailable> {
        self.call("/etcdserverpb.Lease/LeaseRevoke", wire::LeaseRequest { id }, DEADLINE).await
    }

    pub async fn version(&self) -> Result<String, Unavailable> {
        let path = "/etcdserverpb.Maintenance/Status";
        Ok(self.call::<_, wire::StatusResponse>(path, (), DEADLINE).await?.version)
    }

    /// A read is safe to repeat, so it is tried on each member.
    pub(crate) async fn range(
        &self,
        request: wire::RangeRequest,
    ) -> Result<wire::RangeResponse, Unavailable> {
        let members = lock(&self.state).settings.endpoints.len();
        let mut causes = Vec::new();
        for _ in 0..members {
            match self.call("/etcdserverpb.KV/Range", request.clone(), DEADLINE).await {
                Ok(response) => return Ok(response),
                Err(Unavailable(cause)) => causes.push(cause),
            }
        }
        causes.sort();
        causes.dedup();
        // This is all that a client sees of a refusal by TLS.
        if causes.iter().any(|cause| cause.contains("closed")) {
            causes.push(
                "if etcd runs, check `https` and the certificate in `saltern.cluster.tls`".into(),
            );
        }
        Err(Unavailable(causes.join("; ")))
    }

    pub(crate) async fn txn(
        &self,
        request: wire::TxnRequest,
    ) -> Result<wire::TxnResponse, Unavailable> {
        self.call("/etcdserverpb.KV/Txn", request, DEADLINE).await
    }

    pub(crate) async fn watch(
        &self,
        create: wire::WatchCreateRequest,
    ) -> Result<Watch, Unavailable> {
        let member = lock(&self.state).member.clone();
        let first = wire::WatchRequest { create: Some(create) };
        let requests = tokio_stream::once(first).chain(tokio_stream::pending());
        let open = async {
            let path = PathAndQuery::from_static("/etcdserverpb.Watch/Watch");
            member.client().await?.streaming(request(requests), path, ProstCodec::default()).await
        };
        let responses = self.within(DEADLINE, &member, open).await?.into_inner();
        Ok(Watch { etcd: self.clone(), member, responses })
    }

    async fn call<Question: Message + 'static, Answer: Message + Default + 'static>(
        &self,
        path: &'static str,
        question: Question,
        deadline: Duration,
    ) -> Result<Answer, Unavailable> {
        let member = lock(&self.state).member.clone();
        let call = async {
            let path = PathAndQuery::from_static(path);
            member.client().await?.unary(request(question), path, ProstCodec::default()).await
        };
        Ok(self.within(deadline, &member, call).await?.into_inner())
    }

    async fn within<T>(
        &self,
        deadline: Duration,
        member: &Member,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Unavailable> {
        match timeout(deadline, call).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(status)) => Err(self.leave(member, &describe(&status))),
            Err(_) => Err(self.leave(member, "it does not answer in time")),
        }
    }

    /// Goes to the next member, unless another call has done so already.
    fn leave(&self, member: &Member, cause: &str) -> Unavailable {
        let mut state = lock(&self.state);
        if !member.left.is_cancelled() {
            member.left.cancel();
            state.member = Member::new(&state.settings, member.index + 1, &self.runtime);
        }
        Unavailable(format!("{}: {cause}", member.url))
    }
}

impl Member {
    fn new(settings: &EtcdSettings, index: usize, runtime: &Handle) -> Self {
        let _inside = runtime.enter();
        let index = index % settings.endpoints.len();
        let endpoint = &settings.endpoints[index];
        Self {
            index,
            url: endpoint.url.clone(),
            channel: connect::channel(endpoint, &settings.tls),
            left: CancellationToken::new(),
        }
    }

    async fn client(&self) -> Result<Grpc<Channel>, Status> {
        let mut client = Grpc::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE);
        client.ready().await.map_err(|error| Status::from_error(error.into()))?;
        Ok(client)
    }
}

impl Watch {
    /// A member that is frozen or cut off says nothing, so a watch also ends when any other call
    /// gives up on its member.
    pub(crate) async fn next(&mut self) -> Result<Vec<wire::Event>, Unavailable> {
        let cause = match self.member.left.run_until_cancelled(self.responses.message()).await {
            Some(Ok(Some(response))) if !response.canceled => return Ok(response.events),
            Some(Err(status)) => describe(&status),
            _ => "the watch has ended".into(),
        };
        Err(self.etcd.leave(&self.member, &cause))
    }
}

/// Without this header, a member that has lost its quorum would keep a call or a watch waiting.
fn request<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
    request
}

/// The innermost cause is the one that an operator can act on.
fn describe(status: &Status) -> String {
    let innermost = std::iter::successors(status.source(), |cause| Error::source(*cause)).last();
    innermost.map_or_else(|| status.message().into(), ToString::to_string)
}
