//! The egress proxy: HTTP and CONNECT to the hosts of `sandbox.allow_hosts`, and to nothing else.

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Method, Request, Response, StatusCode, Uri, upgrade};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpStream, lookup_host};
use tracing::warn;
use url::Host;

use super::reply::{self, BodyError, Refusal, Reply, remove_hop_by_hop};
use super::{Account, Connection};
use crate::config::HostRule;
use crate::domain::audit::{Action, Entry};
use crate::domain::context::Namespace;
use crate::net::is_public;
use crate::text::{excerpt, root_cause};

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Of one sandbox's refusals. The metric counts them all.
const LOGGED_PER_MINUTE: NonZeroU32 = NonZeroU32::new(120).expect("it is not 0");

pub struct Egress {
    allowed: Vec<HostRule>,
    /// The host's own proxies.
    upstream: Matcher,
    account: Account,
    logged: DefaultDirectRateLimiter,
}

/// How an allowed host is reached.
enum Path {
    /// The addresses that were checked, so that a second lookup cannot give others.
    Direct(Vec<SocketAddr>),
    Through(Intercept),
}

impl Egress {
    pub fn new(allowed: Vec<HostRule>, upstream: Matcher, account: Account) -> Self {
        let logged = RateLimiter::direct(Quota::per_minute(LOGGED_PER_MINUTE));
        Self { allowed, upstream, account, logged }
    }

    /// For a connection to an address on the sandbox's loopback that stands for the same on the host's.
    pub async fn forward(&self, mut inside: TcpStream, address: SocketAddr) {
        // A worker that was adopted may listen for one that is no longer allowed.
        if !self.is_listed(address) {
            return drop(self.refuse_unlisted(&address.to_string()));
        }
        if let Ok(mut outside) = connect(address).await {
            let _ = copy_bidirectional(&mut inside, &mut outside).await;
        }
    }

    pub(super) async fn answer(
        &self,
        mut request: Request<Incoming>,
        connection: &Connection,
    ) -> Result<Reply, Refusal> {
        let is_tunnel = request.method() == Method::CONNECT;
        let (host, port) = target(request.uri(), is_tunnel).ok_or_else(|| {
            Refusal::bad_request(
                "this is a proxy; send CONNECT HOST:PORT, or a request for an http:// URL",
            )
        })?;
        let path = self.path_to(&host, port, is_tunnel).await?;
        let failed = |error: BodyError| {
            let problem = format!("the relay cannot reach {host}:{port}: {}", root_cause(&*error));
            Refusal::new(StatusCode::BAD_GATEWAY, problem)
        };
        if !is_tunnel {
            return pass_on(request, (&host, port), path, connection).await.map_err(failed);
        }
        let inside = upgrade::on(&mut request);
        let mut outside =
            tunnel(&format!("{host}:{port}"), path, connection).await.map_err(failed)?;
        connection.spawn(async move {
            let mut inside = TokioIo::new(inside.await.ok()?);
            copy_bidirectional(&mut inside, &mut outside).await.ok()
        });
        Ok(Response::new(reply::whole("")))
    }

    async fn path_to(&self, host: &Host, port: u16, is_tunnel: bool) -> Result<Path, Refusal> {
        // Before any lookup, since a name can carry data to whoever serves its domain.
        if !self.allowed.iter().any(|rule| rule.covers(host, port)) {
            let is_usual = matches!((host, port), (Host::Domain(_), 80 | 443));
            let entry = if is_usual { host.to_string() } else { format!("{host}:{port}") };
            return Err(self.refuse_unlisted(&entry));
        }
        let found = lookup_host(format!("{host}:{port}")).await.map(Vec::from_iter);
        let mut addresses = found.as_deref().unwrap_or_default().to_vec();
        let refused: Vec<_> =
            addresses.extract_if(.., |it| !is_public(it.ip()) && !self.is_listed(*it)).collect();
        if let (Some(address), []) = (refused.first(), &*addresses) {
            let problem = format!(
                "{host} has the private address {address}; add \"{address}\" to sandbox.allow_hosts to allow it"
            );
            return Err(self.refuse(&format!("{host}:{port}"), problem));
        }
        let scheme = if is_tunnel { "https" } else { "http" };
        let uri = format!("{scheme}://{host}:{port}").parse().ok();
        let is_local = addresses.iter().any(|address| address.ip().is_loopback());
        let proxy = uri.and_then(|uri: Uri| self.upstream.intercept(&uri)).filter(|_| !is_local);
        match (proxy, found) {
            // Behind a proxy, the host itself often cannot look names up.
            (Some(proxy), _) if refused.is_empty() => Ok(Path::Through(proxy)),
            (_, Ok(_)) => Ok(Path::Direct(addresses)),
            (_, Err(error)) => Err(Refusal::new(
                StatusCode::BAD_GATEWAY,
                format!("the relay cannot look up {host}: {error}"),
            )),
        }
    }

    fn is_listed(&self, address: SocketAddr) -> bool {
        self.allowed.iter().any(|rule| rule.address() == Some(address))
    }

    fn refuse_unlisted(&self, entry: &str) -> Refusal {
        let entry = excerpt(entry, 300);
        let problem = format!(
            "the sandbox may not reach this host; add \"{entry}\" to sandbox.allow_hosts to allow it"
        );
        self.refuse(&entry, problem)
    }

    fn refuse(&self, host: &str, problem: String) -> Refusal {
        let Account { namespace: Namespace { owner, agent }, metrics, records, .. } = &self.account;
        metrics.egress_refusals.get_or_create(&[("agent", agent.to_string())]).inc();
        if let Some(records) = records {
            records.audit.record(
                Entry::new(Action::EgressRefusal).of(owner).agent(agent).with("host", host),
            );
        }
        if self.logged.check().is_ok() {
            warn!(%agent, caller = owner.as_stored(), host, "refused a connection: {problem}");
        }
        Refusal::new(StatusCode::FORBIDDEN, problem)
    }
}

fn target(uri: &Uri, is_tunnel: bool) -> Option<(Host, u16)> {
    let host = Host::parse(uri.host()?.trim_end_matches('.')).ok()?;
    let port = match (is_tunnel, uri.scheme_str()) {
        (true, _) => uri.port_u16()?,
        (false, Some("http")) => uri.port_u16().unwrap_or(80),
        (false, _) => return None,
    };
    Some((host, port))
}

async fn connect(addresses: impl tokio::net::ToSocketAddrs) -> io::Result<TcpStream> {
    let stream = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(addresses)).await??;
    stream.set_nodelay(true).map(|()| stream)
}

trait Stream: tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin {}

impl<T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin> Stream for T {}

async fn tunnel(
    authority: &str,
    path: Path,
    connection: &Connection,
) -> Result<Box<dyn Stream>, BodyError> {
    if let Path::Direct(addresses) = &path {
        return Ok(Box::new(connect(&**addresses).await?));
    }
    let request = Request::connect(authority).header(HOST, authority).body(String::new())?;
    let response = exchange(request, path, connection).await?;
    if !response.status().is_success() {
        return Err(format!("the host's proxy answered {}", response.status()).into());
    }
    Ok(Box::new(TokioIo::new(upgrade::on(response).await?)))
}

async fn pass_on(
    mut request: Request<Incoming>,
    (host, port): (&Host, u16),
    path: Path,
    connection: &Connection,
) -> Result<Reply, BodyError> {
    // Made anew from what was checked. Another `Host` could name another site on the same server.
    let authority = if port == 80 { host.to_string() } else { format!("{host}:{port}") };
    let resource = request.uri().path_and_query().map_or("/", |it| it.as_str());
    *request.uri_mut() = match path {
        Path::Direct(_) => resource.parse()?,
        Path::Through(_) => format!("http://{authority}{resource}").parse()?,
    };
    remove_hop_by_hop(request.headers_mut());
    request.headers_mut().insert(HOST, HeaderValue::try_from(authority)?);
    let mut response = exchange(request, path, connection).await?;
    remove_hop_by_hop(response.headers_mut());
    Ok(response.map(|body| body.map_err(BodyError::from).boxed_unsync()))
}

/// On a connection of its own.
async fn exchange<Body>(
    mut request: Request<Body>,
    path: Path,
    connection: &Connection,
) -> Result<Response<Incoming>, BodyError>
where
    Body: hyper::body::Body<Data: Send, Error: Into<BodyError>> + 'static,
{
    let stream = match path {
        Path::Direct(addresses) => connect(&*addresses).await?,
        Path::Through(proxy) => {
            let (host, port) =
                target(proxy.uri(), false).ok_or("the host's proxy must have an http:// URL")?;
            request
                .headers_mut()
                .extend(proxy.basic_auth().map(|it| (PROXY_AUTHORIZATION, it.clone())));
            connect(format!("{host}:{port}")).await?
        }
    };
    let (mut sender, driver) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    connection.spawn(driver.with_upgrades());
    Ok(sender.send_request(request).await?)
}
