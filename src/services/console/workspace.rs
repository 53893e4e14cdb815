//! A session's workspace, for its owner or an admin: whose it is, and what has changed in it.

use std::io::Seek;

use serde::Serialize;

use crate::actors::repos::Patch;
use crate::domain::caller::Caller;
use crate::domain::repo::{Checkout, DiffSummary};
use crate::domain::task::Context;
use crate::ids::SessionId;
use crate::services::gateway::{GatewayError, LocalGateway};
use crate::stores::StoreError;

#[derive(Serialize)]
pub struct Changes {
    checkout: Checkout,
    summary: DiffSummary,
    omissions: Vec<String>,
}

pub async fn context_of(
    gateway: &LocalGateway,
    caller: &Caller,
    id: &SessionId,
) -> Result<Context, GatewayError> {
    gateway.require(caller, id).await?;
    stored_context(gateway, id).await
}

async fn stored_context(gateway: &LocalGateway, id: &SessionId) -> Result<Context, GatewayError> {
    let problem =
        "This session was not begun through the relay, so the relay does not have its workspace.";
    gateway.tasks.context_of(id).await?.ok_or_else(|| GatewayError::BadRequest(problem.into()))
}

/// With the patch. `None` for a session without a repository.
pub async fn changes(
    gateway: &LocalGateway,
    caller: &Caller,
    id: &SessionId,
) -> Result<Option<(Changes, std::fs::File)>, GatewayError> {
    let home = gateway.home_for(&gateway.require(caller, id).await?)?;
    if !gateway.repos.has_checkout(id) {
        return Ok(None);
    }
    let made = gateway.repos.patch(home, stored_context(gateway, id).await?).await?;
    let Patch { file, checkout, summary, omissions } = made.map_err(|problem| {
        GatewayError::BadRequest(format!("The diff cannot be made: {problem}"))
    })?;
    let mut file = file.into_file();
    file.rewind().map_err(StoreError::from)?;
    Ok(Some((Changes { checkout, summary, omissions }, file)))
}
