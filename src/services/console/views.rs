//! Streams of a view that is made again and again. Each item differs from the one before it.

use std::time::Duration;

use futures_util::stream::{self, LocalBoxStream, StreamExt};
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::services::gateway::{GatewayError, Items};

/// When a view is made again: after a change, but not too often, and now and then without one.
pub struct Pace {
    pub shortest: Duration,
    pub longest: Duration,
    pub changes: Vec<LocalBoxStream<'static, ()>>,
}

pub fn changes_of<T: 'static>(mut signal: watch::Receiver<T>) -> LocalBoxStream<'static, ()> {
    signal.mark_unchanged();
    stream::unfold(signal, async |mut signal| signal.changed().await.ok().map(|()| ((), signal)))
        .boxed_local()
}

pub fn every<View: Serialize>(
    pause: Duration,
    make: impl AsyncFnMut() -> Result<View, GatewayError> + 'static,
) -> Items {
    paced(Pace { shortest: pause, longest: pause, changes: Vec::new() }, make)
}

pub fn paced<View: Serialize>(
    pace: Pace,
    mut make: impl AsyncFnMut() -> Result<View, GatewayError> + 'static,
) -> Items {
    let Pace { shortest, longest, changes } = pace;
    let signals = changes.len() + 1;
    let mut changes = stream::select_all(changes).chain(stream::pending()).ready_chunks(signals);
    Box::pin(async_stream::try_stream! {
        let mut last = String::new();
        loop {
            let json = encode(make().await?);
            if json != last {
                last.clone_from(&json);
                yield json;
            }
            sleep(shortest).await;
            drop(timeout(longest - shortest, changes.next()).await);
        }
    })
}

pub fn encode(item: impl Serialize) -> String {
    serde_json::to_string(&item).unwrap_or_default()
}
