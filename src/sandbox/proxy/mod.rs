//! Serves a sandbox's listening sockets: the model proxy, the egress proxy, and the allowed loopback addresses.
//!
//! A connection comes from the sandbox whose socket accepted it, so nothing in a request says who is calling.

mod counting;
mod egress;
mod files;
mod model;
mod reply;
mod routes;
#[cfg(test)]
mod tests;
mod usage;

use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::ArbiterHandle;
use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use hyper::Request;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

use super::{EGRESS_PORT, Meter, SERVICES_PORT, Sandbox};
use crate::actors::audit::Audit;
use crate::actors::ledger::Ledger;
use crate::domain::context::Namespace;
use crate::metrics::Metrics;
use crate::stores::uploads::Uploads;
use egress::Egress;
use model::ModelProxy;
pub use reply::Refusal;
use reply::Reply;
pub use routes::{RouteError, Routes};

pub(super) const CAPTURE_PATH: &str = "/requests";

/// To the relay's services, and as many again to other hosts. More wait.
const MAX_CONNECTIONS: usize = 512;
/// Of a request's head, and of what is read ahead on one connection.
const BUFFER_BYTES: usize = 64 << 10;

/// Takes the body that dsh's plugin posts, and gives the JSON of the answer.
pub type Capture = Arc<dyn Fn(Bytes) -> BoxFuture<'static, Result<String, Refusal>> + Send + Sync>;

/// Whose sandbox it is, and where its calls are recorded.
#[derive(Clone)]
pub struct Account {
    pub namespace: Namespace,
    pub metrics: Arc<Metrics>,
    /// `doctor` has neither of these, and no task.
    pub records: Option<Records>,
    pub capture: Option<Capture>,
}

#[derive(Clone)]
pub struct Records {
    pub uploads: Uploads,
    pub ledger: Ledger,
    pub audit: Audit,
}

/// They stop, with their connections, when this is dropped.
pub struct Proxies {
    _running: DropGuard,
}

impl Proxies {
    pub fn start(
        thread: &ArbiterHandle,
        listeners: Vec<std::net::TcpListener>,
        (sandbox, account): (Arc<Sandbox>, Account),
        meter: Meter,
    ) -> Self {
        let stop = CancellationToken::new();
        let running = stop.clone().drop_guard();
        thread.spawn_fn(move || {
            let allowed = sandbox.settings.allow_hosts.clone();
            let egress = Egress::new(allowed, Matcher::from_env(), account.clone());
            let model = ModelProxy::new(sandbox.routes.clone(), account, meter);
            actix::spawn(
                stop.clone().run_until_cancelled_owned(serve(listeners, model, egress, stop)),
            );
        });
        Self { _running: running }
    }
}

async fn serve(
    listeners: Vec<std::net::TcpListener>,
    model: ModelProxy,
    egress: Egress,
    stop: CancellationToken,
) {
    let (model, egress) = (Rc::new(model), Rc::new(egress));
    let [inward, outward] = [(); 2].map(|()| Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    let listen = async |listener: std::net::TcpListener| {
        let address = listener.local_addr()?;
        let slots = if address.port() == SERVICES_PORT { &inward } else { &outward };
        accept(listener, slots, &stop, |stream, connection| {
            let (model, egress) = (model.clone(), egress.clone());
            async move {
                match address.port() {
                    SERVICES_PORT => http(stream, |request| model.answer(request)).await,
                    EGRESS_PORT => {
                        http(stream, |request| egress.answer(request, &connection)).await
                    }
                    _ => egress.forward(stream, address).await,
                }
                drop(connection);
            }
        })
        .await
    };
    for error in
        join_all(listeners.into_iter().map(listen)).await.into_iter().filter_map(Result::err)
    {
        warn!(%error, "cannot serve a socket of a sandbox");
    }
}

/// One connection's place among the sandbox's. What is spawned for it keeps that place, and ends with the proxies.
#[derive(Clone)]
struct Connection {
    _slot: Rc<OwnedSemaphorePermit>,
    stop: CancellationToken,
}

impl Connection {
    fn spawn(&self, work: impl Future + 'static) {
        let connection = self.clone();
        actix::spawn(async move { drop(connection.stop.run_until_cancelled(work).await) });
    }
}

async fn accept<Served: Future + 'static>(
    listener: std::net::TcpListener,
    slots: &Arc<Semaphore>,
    stop: &CancellationToken,
    serve: impl Fn(TcpStream, Connection) -> Served,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The relay is out of files, which passes.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let slot = slots.clone().acquire_owned().await.map_err(io::Error::other)?;
        let connection = Connection { _slot: Rc::new(slot), stop: stop.clone() };
        let _ = stream.set_nodelay(true);
        connection.spawn(serve(stream, connection.clone()));
    }
}

async fn http<Answer: Future<Output = Result<Reply, Refusal>>>(
    stream: TcpStream,
    answer: impl Fn(Request<Incoming>) -> Answer,
) {
    let service = service_fn(|request| {
        let answer = answer(request);
        async { Ok::<_, Infallible>(answer.await.unwrap_or_else(Refusal::into_reply)) }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    let serving = server.max_buf_size(BUFFER_BYTES).serve_connection(TokioIo::new(stream), service);
    let _ = serving.with_upgrades().await;
}
