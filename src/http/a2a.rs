//! What the A2A bindings share: from a decoded operation to its result.

use actix::Addr;
use actix_web::{HttpRequest, HttpResponse};
use bytes::Bytes;

use super::forward::Routed;
use super::{Shared, header};
use crate::a2a::A2aError;
use crate::a2a::jsonrpc::Operation;
use crate::actors::rpc::{A2aRpc, Perform, Performed};
use crate::auth::Caller;
use crate::task::Origin;
use crate::trace::parse_traceparent;

pub enum Outcome {
    Performed(Performed),
    /// Another node of the cluster has answered, in the same binding.
    Forwarded(HttpResponse),
}

/// `body` is the request's, in case it has to be passed on.
pub async fn dispatch(
    shared: &Shared,
    rpc: &Addr<A2aRpc>,
    (request, body): (&HttpRequest, Bytes),
    caller: Caller,
    operation: Operation,
) -> Result<Outcome, A2aError> {
    let caller = Caller { tenant: operation.tenant().to_owned(), ..caller };
    let place = shared.operations.place(&caller, &operation).await?;
    let claimed = match shared.route(place, request, &caller, body).await? {
        Routed::Here(claimed) => claimed,
        Routed::Answered(response) => return Ok(Outcome::Forwarded(response)),
    };
    let traceparent =
        header(request, "traceparent").filter(|value| parse_traceparent(value).is_some());
    let origin =
        Origin { base_url: shared.a2a_url(request), traceparent: traceparent.map(str::to_owned) };
    let performed = rpc.send(Perform { caller, operation, origin, claimed }).await;
    performed
        .map_err(|_| A2aError::Unavailable("the relay is stopping".into()))?
        .map(Outcome::Performed)
}
