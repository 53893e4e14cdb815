//! Asking an actor something, and giving it a channel as a stream.

use actix::prelude::*;
use futures_util::{Stream, stream};
use tokio::sync::{mpsc, oneshot};

use crate::a2a::A2aError;
use crate::stores::StoreError;

/// The actor ended without answering, which it does only when the relay does.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the relay is stopping")]
pub struct Stopped;

impl From<Stopped> for A2aError {
    fn from(error: Stopped) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<Stopped> for StoreError {
    fn from(error: Stopped) -> Self {
        Self(error.to_string())
    }
}

/// Sends a message that carries the channel for its answer. Unlike with `Addr::send`, it is in the mailbox
/// when this returns, in order with `do_send`, and stays there if the future is dropped.
pub fn ask<A, M, T, F>(
    actor: &Addr<A>,
    message: F,
) -> impl Future<Output = Result<T, Stopped>> + use<A, M, T, F>
where
    A: Actor<Context = Context<A>> + Handler<M>,
    M: Message<Result = ()> + Send + 'static,
    F: FnOnce(oneshot::Sender<T>) -> M,
{
    let (reply, answer) = oneshot::channel();
    actor.do_send(message(reply));
    async move { answer.await.map_err(|_| Stopped) }
}

pub fn into_stream<T>(mut channel: mpsc::UnboundedReceiver<T>) -> impl Stream<Item = T> {
    stream::poll_fn(move |context| channel.poll_recv(context))
}

/// Goes on to its end even if this future is dropped, as a request's is when its client hangs up.
pub async fn to_completion<T: 'static>(work: impl Future<Output = T> + 'static) -> T {
    match actix::spawn(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The thread is stopping.
        Err(Err(_)) => std::future::pending().await,
    }
}
