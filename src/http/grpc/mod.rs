//! A2A 1.0 over gRPC, on its own port and thread, with the standard services for health and reflection.

mod a2a;
mod health;
mod standard;
mod status;

use std::convert::Infallible;
use std::io::Cursor;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::Arbiter;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::Status;
use tonic::body::Body;
use tracing::{debug, error, warn};

use super::body::Bodies;
use super::card::Cards;
use super::{Api, SHUTDOWN_SECONDS, origin};
use crate::a2a::protobuf::SERVICE;
use a2a::A2aOverGrpc;
use health::Readiness;

/// As long as the HTTP server waits for a first request.
const PREFACE_TIMEOUT: Duration = Duration::from_secs(5);
const PREFACE_BYTES: usize = 24;
/// Finds a client that is gone, and keeps a silent stream's connection open through a NAT.
const PING_EVERY: Duration = Duration::from_secs(30);
const ACCEPT_PAUSE: Duration = Duration::from_millis(500);
/// Beyond `limits.open_streams`, so that a cancel does not queue in its client behind the streams.
const SPARE_CALLS: usize = 128;

pub struct Server {
    thread: Arbiter,
    connections: TaskTracker,
}

struct Services {
    a2a: A2aOverGrpc,
    standard: standard::Services,
    max_calls: u32,
    stopping: CancellationToken,
}

/// The other end of a connection.
#[derive(Clone, Copy)]
struct Remote {
    address: IpAddr,
    is_agent: bool,
}

impl Server {
    pub(super) fn start(
        listener: std::net::TcpListener,
        api: Arc<Api>,
        (bodies, cards): (Arc<Bodies>, Arc<Cards>),
        http_port: u16,
        stopping: CancellationToken,
    ) -> Self {
        let (thread, connections) = (Arbiter::new(), TaskTracker::new());
        let tracker = connections.clone();
        thread.spawn_fn(move || {
            crate::runtime::keep_until_thread_ends();
            let services = Rc::new(Services {
                a2a: A2aOverGrpc::new(&api, bodies, cards, http_port),
                standard: standard::services(Readiness {
                    health: api.health.clone(),
                    stopping: stopping.clone(),
                }),
                max_calls: (api.config.limits.open_streams + SPARE_CALLS) as u32,
                stopping: stopping.clone(),
            });
            let is_agents = origin::agent_detector(&api.config, api.access.clone());
            let accepting = accept(listener, services, is_agents, tracker);
            actix::spawn(stopping.run_until_cancelled_owned(accepting));
        });
        Self { thread, connections }
    }

    /// Waits for the calls under way, once it has been told to stop.
    pub async fn stopped(self) {
        self.connections.close();
        let _ = timeout(Duration::from_secs(SHUTDOWN_SECONDS), self.connections.wait()).await;
        self.thread.stop();
    }
}

async fn accept(
    listener: std::net::TcpListener,
    services: Rc<Services>,
    is_agents: impl Fn(&TcpStream) -> bool,
    connections: TaskTracker,
) {
    let listener = match TcpListener::from_std(listener) {
        Ok(listener) => listener,
        Err(error) => return error!(%error, "cannot serve gRPC"),
    };
    loop {
        match listener.accept().await {
            Ok((stream, address)) => {
                let remote = Remote { address: address.ip(), is_agent: is_agents(&stream) };
                connections.spawn_local(services.clone().serve(stream, remote));
            }
            Err(error) => {
                warn!(%error, "cannot accept a gRPC connection");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

impl Services {
    async fn serve(self: Rc<Self>, stream: TcpStream, remote: Remote) {
        let _ = stream.set_nodelay(true);
        // hyper waits for HTTP/2's preface for ever, and pings only after it.
        let ((mut reader, writer), mut preface) = (stream.into_split(), [0; PREFACE_BYTES]);
        let Ok(Ok(_)) = timeout(PREFACE_TIMEOUT, reader.read_exact(&mut preface)).await else {
            return;
        };
        let stream = tokio::io::join(Cursor::new(preface).chain(reader), writer);
        let services = self.clone();
        let service = service_fn(move |request| {
            let services = services.clone();
            async move { Ok::<_, Infallible>(services.route(request, remote).await) }
        });
        let connection = http2::Builder::new(OnThisThread)
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_EVERY)
            .max_concurrent_streams(self.max_calls)
            .serve_connection(TokioIo::new(stream), service);
        let mut connection = std::pin::pin!(connection);
        if self.stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }

    async fn route(&self, request: Request<Incoming>, remote: Remote) -> Response<Body> {
        let path = request.uri().path().to_owned();
        debug!(path, "gRPC call");
        let (service, method) = path.trim_start_matches('/').split_once('/').unwrap_or_default();
        let refusal = match self.standard.get(service) {
            _ if remote.is_agent => Status::permission_denied(origin::AGENT_REFUSAL),
            Some(call) => return call(request).await,
            None if service == SERVICE => {
                match self.a2a.call(method, request, remote.address).await {
                    Ok(response) => return response,
                    Err(status) => status,
                }
            }
            None => Status::unimplemented(format!("A2A is the service {SERVICE}")),
        };
        refusal.into_http()
    }
}

#[derive(Clone)]
struct OnThisThread;

impl<F: Future + 'static> hyper::rt::Executor<F> for OnThisThread {
    fn execute(&self, future: F) {
        actix::spawn(future);
    }
}
