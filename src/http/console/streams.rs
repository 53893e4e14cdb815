//! `GET /console/api/remote.mux`: the gateway's streams, and the console's own.

use std::rc::Rc;
use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse, web};
use futures_util::{StreamExt, stream};
use serde_json::Value;

use crate::actors::console::{Target, keep_looking};
use crate::actors::gateway::mux::Items;
use crate::gateway::{GatewayError, typed};
use crate::http::Shared;
use crate::http::gateway::peers;
use crate::http::gateway::streams::{Visitor, serve};
use crate::time::Timestamp;

const PULSE_EVERY: Duration = Duration::from_secs(5);

pub async fn get(
    request: HttpRequest,
    payload: web::Payload,
    shared: web::Data<Shared>,
) -> HttpResponse {
    serve((&request, payload), shared, super::PATH, open)
}

async fn open(visitor: Rc<Visitor>, endpoint: String, args: Value) -> Result<Items, GatewayError> {
    let console = visitor.shared.console(visitor.caller.clone());
    match endpoint.as_str() {
        "sessions" => {
            let own = console.sessions(typed(&args, "")?);
            Ok(stream::select(own, peers::streams_of_all(visitor, "sessions", args).map(Ok))
                .boxed_local())
        }
        "conversation" | "history" => {
            let target: Target = typed(&args, "")?;
            let claimed = target.parent_id.as_ref().unwrap_or(&target.session_id);
            if let Some(owner) = peers::owner_of(&visitor.shared, claimed).await? {
                return Ok(peers::stream(visitor, owner, endpoint, args));
            }
            if endpoint == "conversation" {
                return console.conversation(target).await;
            }
            let page = console
                .history(&target, typed(&args, "/before")?, typed(&args, "/isStored")?)
                .await;
            Ok(stream::iter([page]).boxed_local())
        }
        "tasks" => Ok(console.tasks(typed(&args, "")?)),
        "health" => console.health(),
        // A page cannot see pings, so it has no other way to notice a dead connection.
        "pulse" => Ok(keep_looking(PULSE_EVERY, async || Ok(Some(Timestamp::now())))),
        _ => visitor.open(endpoint, args).await,
    }
}
