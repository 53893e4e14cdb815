//! The actor that the A2A routes send their operations to. Each HTTP worker has one.
//!
//! An operation that has started runs to its end even if its caller hangs up. What waits here is bounded
//! by the open requests.

use std::rc::Rc;

use actix::prelude::*;
use tokio::sync::oneshot;

use super::mailbox::{Stopped, ask};

/// What the actor runs. It is a trait because the service that implements it uses the other actors.
pub trait Operations: 'static {
    type Request: Send;
    type Response: Send;

    async fn perform(&self, request: Self::Request) -> Self::Response;
}

/// The handle on the actor.
pub struct A2aRpc<O: Operations>(Addr<RpcActor<O>>);

impl<O: Operations> Clone for A2aRpc<O> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<O: Operations> A2aRpc<O> {
    /// Starts it on the current thread, which should be the one that writes the responses.
    pub fn start(operations: O) -> Self {
        Self(RpcActor(Rc::new(operations)).start())
    }

    pub async fn perform(&self, request: O::Request) -> Result<O::Response, Stopped> {
        ask(&self.0, |reply| Perform::<O> { request, reply }).await
    }
}

struct RpcActor<O>(Rc<O>);

impl<O: Operations> Actor for RpcActor<O> {
    type Context = Context<Self>;
}

struct Perform<O: Operations> {
    request: O::Request,
    reply: oneshot::Sender<O::Response>,
}

impl<O: Operations> Message for Perform<O> {
    type Result = ();
}

impl<O: Operations> Handler<Perform<O>> for RpcActor<O> {
    type Result = ();

    fn handle(&mut self, Perform { request, reply }: Perform<O>, _: &mut Context<Self>) {
        let operations = self.0.clone();
        // A task of its own, so that a panic ends one operation and not the actor.
        actix::spawn(async move { drop(reply.send(operations.perform(request).await)) });
    }
}
