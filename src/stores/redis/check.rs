//! Tries a cluster's real commands and scripts, under keys that no node uses.

use std::time::Duration;

use redis::AsyncCommands;
use uuid::Uuid;

use super::{Claim, ClaimRequest, Claims, Redis, SharedChats, SharedSpending, View};
use crate::config::Cluster;
use crate::ids::CallerId;
use crate::stores::StoreError;

pub async fn check_cluster(settings: &Cluster) -> Result<(), StoreError> {
    let key_prefix = format!("{}:check:{}", settings.key_prefix, Uuid::new_v4());
    let redis = Redis::new(settings.redis_url.expose())?;
    let claims = Claims::new(&Cluster { key_prefix: key_prefix.clone(), ..settings.clone() })?;
    // A serial that Redis has not reached looks like lost data, which takes the most commands.
    let view = View { id: "check".into(), epoch: 1, serial: 1, ..View::default() };
    let message = Claim { digest: Some("0".into()), ..Claim::default() };
    let subjects = [("message".to_owned(), message)].into();
    claims.call(&view, &ClaimRequest::Assert { subjects, last: true }).await?;
    claims.call(&view, &ClaimRequest::Withdraw { subject: "message".into() }).await?;

    let (caller, today) = (CallerId::Anonymous, jiff::civil::Date::default());
    let spending =
        SharedSpending { redis: redis.clone(), key_prefix: key_prefix.clone(), node: view.id };
    spending.publish(today, &[(caller.clone(), Default::default())]).await?;
    let chats = SharedChats { redis: redis.clone(), key_prefix: key_prefix.clone() };
    chats.put(b"", String::new(), Duration::from_mins(1)).await?;
    chats.remove(b"", String::new()).await?;
    chats.take(b"").await?;

    let keys = [
        format!("{key_prefix}:nodes"),
        format!("{key_prefix}:serial"),
        spending.key(&caller, today),
    ];
    Ok(redis.connection().await?.del(&keys).await?)
}
