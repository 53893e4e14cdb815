//! The gateway: dsh's remote protocol for browsers, as far as each token allows.
//!
//! [`Gateway`] finds the node that a call or a stream is for, and [`LocalGateway`] carries it out there.

mod call;
mod error;
mod lifetime;
mod local;
mod remote;

use std::cmp::Reverse;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream::{self, LocalBoxStream, StreamExt};
use serde_json::{Value, json};
use uuid::Uuid;

use super::access::Requester;
use crate::dsh::Outcome;
use crate::dsh::frames::Summary;
use crate::dsh::listing::SessionList;
use crate::ids::SessionId;
pub use call::{Call, Envelope, typed};
pub use error::GatewayError;
use error::{NO_SUCH_REQUEST, UNAVAILABLE};
pub use local::LocalGateway;
pub use remote::RemoteGateways;

/// What the gateway's routes begin with. At the root it serves every agent, and after `/agents/ID` that one.
pub const PATH: &str = "/dsh";

/// The JSON texts of one stream. An error is the last item.
pub type Items = LocalBoxStream<'static, Result<String, GatewayError>>;

#[derive(Clone)]
pub struct Gateway {
    pub local: LocalGateway,
    pub remote: RemoteGateways,
}

impl Gateway {
    /// A call about a session goes to that session's node. A list comes from all, and an answer is for any.
    pub async fn call(
        &self,
        requester: &Requester,
        method: &str,
        args: Value,
    ) -> Result<Outcome, GatewayError> {
        let call = Call::read(method, &args)?;
        if let Some(session_id) = call.session_id()
            && let Some(owner) = self.remote.owner_of(session_id).await?
        {
            return self.remote.call(&owner, requester, method, &args).await;
        }
        let (is_list, is_answer) = (matches!(call, Call::List), matches!(call, Call::Answer(_)));
        if requester.is_forwarded || !(is_list || is_answer) {
            return self.local.call(&requester.caller, call, method, args).await;
        }
        let own = self.local.call(&requester.caller, call, method, args.clone()).await;
        if is_answer
            && !matches!(own, Err(GatewayError::NoSuchRequest | GatewayError::Unavailable(_)))
        {
            return own;
        }
        let peers = self.remote.peers();
        let others = join_all(
            peers.iter().map(|peer| self.remote.call_briefly(peer, requester, method, &args)),
        )
        .await;
        let all = [own].into_iter().chain(others).collect();
        if is_list { merged_lists(all) } else { outcome_of_answer(all) }
    }

    pub async fn upload(
        &self,
        requester: &Requester,
        session_id: &SessionId,
        name: &str,
        bytes: Bytes,
    ) -> Result<Outcome, GatewayError> {
        match self.remote.owner_of(session_id).await? {
            Some(owner) => self.remote.upload(&owner, requester, session_id, name, bytes).await,
            None => self.local.upload(&requester.caller, session_id, name, bytes).await,
        }
    }

    pub async fn open(
        &self,
        requester: &Requester,
        endpoint: &str,
        args: Value,
    ) -> Result<Items, GatewayError> {
        match endpoint {
            "session/follow" => match self.remote.owner_of(&call::addressed_session(&args)?).await?
            {
                Some(owner) => {
                    Ok(self.remote.stream(owner, requester, (&self.remote.path, endpoint), args))
                }
                None => self.local.follow(&requester.caller, args).await,
            },
            "$events" => self.events(requester, &args).await,
            _ => Err(GatewayError::not_offered(endpoint)),
        }
    }

    async fn events(&self, requester: &Requester, args: &Value) -> Result<Items, GatewayError> {
        let subscribe =
            async |client_id: &str| self.local.events(&requester.caller, client_id).await;
        if requester.is_forwarded {
            return subscribe(args["clientId"].as_str().unwrap_or("peer")).await;
        }
        let client_id = Uuid::new_v4().to_string();
        let own = subscribe(&client_id).await?;
        // dsh's clients expect `host`, but its paths are not theirs to know.
        let ready = json!({ "type": "ready", "clientId": client_id, "host": { "home": "" } });
        let others = self.remote.streams_of_all(
            requester,
            (&self.remote.path, "$events"),
            json!({ "clientId": client_id }),
        );
        Ok(stream::iter([Ok(ready.to_string())]).chain(stream::select(own, others)).boxed_local())
    }
}

/// Most recently used first. A node that is down is left out, unless all are.
fn merged_lists(mut all: Vec<Result<Outcome, GatewayError>>) -> Result<Outcome, GatewayError> {
    if all.len() == 1 || !all.iter().flatten().any(|outcome| outcome.ok) {
        return all.swap_remove(0);
    }
    let lists = all.into_iter().flatten().flat_map(|outcome| outcome.into_value("session/list"));
    let mut items: Vec<_> = lists.flat_map(|list: SessionList| list.items).collect();
    items.sort_by_cached_key(|json| {
        Reverse(serde_json::from_str(json.get()).map_or(0, |session: Summary| session.updated_at))
    });
    Ok(Outcome::of(SessionList { items }))
}

/// What the node with the request said. If surely none has it, the answer came too late, and as with dsh
/// that is no error.
fn outcome_of_answer(all: Vec<Result<Outcome, GatewayError>>) -> Result<Outcome, GatewayError> {
    let mut outcome = Ok(Outcome::DONE);
    for said in all {
        let refusal = said.as_ref().map_or_else(|error| Some(error.refusal()), Outcome::refusal);
        match refusal.map(|refusal| refusal.code).as_deref() {
            Some(NO_SUCH_REQUEST) => {}
            Some(UNAVAILABLE) => outcome = said,
            _ => return said,
        }
    }
    outcome
}
