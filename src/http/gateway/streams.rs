//! `GET /dsh/api/remote.mux`

use std::rc::Rc;

use actix_web::{HttpRequest, HttpResponse, web};
use futures_util::stream::LocalBoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Failure, Form, peers};
use crate::actors::gateway::mux::{Closure, Items, Mux, Outgoing};
use crate::actors::rpc::Slot;
use crate::auth::identify;
use crate::config::Role;
use crate::domain::caller::Caller;
use crate::gateway::{GatewayError, addressed_session};
use crate::http::access::bearer;
use crate::http::{Shared, header, socket};

/// One socket's caller.
pub struct Visitor {
    pub shared: web::Data<Shared>,
    pub caller: Caller,
    /// Where the caller reached the relay.
    pub url: String,
    /// The socket is another node's, which passes on what it gets.
    pub is_peer: bool,
    /// What goes before `/api/remote.mux`, on other nodes too.
    pub base: &'static str,
}

pub async fn get(
    request: HttpRequest,
    payload: web::Payload,
    shared: web::Data<Shared>,
) -> HttpResponse {
    serve((&request, payload), shared, super::PATH, Visitor::open)
}

/// Serves a socket whose streams come from `open`.
pub fn serve(
    (request, payload): (&HttpRequest, web::Payload),
    shared: web::Data<Shared>,
    base: &'static str,
    open: impl AsyncFn(Rc<Visitor>, String, Value) -> Result<Items, GatewayError> + Copy + 'static,
) -> HttpResponse {
    let (visitor, incoming, outgoing, response) = match accept(request, payload, shared, base) {
        Ok(accepted) => accepted,
        Err(failure) => return Form::Bare.refuse(&failure),
    };
    Mux::start(incoming, outgoing, move |endpoint, args| {
        let visitor = visitor.clone();
        let opening = async move {
            visitor.count_request()?;
            open(visitor, endpoint, args).await
        };
        stream::once(opening).try_flatten().boxed_local()
    });
    response
}

type Accepted =
    (Rc<Visitor>, LocalBoxStream<'static, Result<String, Closure>>, Rc<Outgoing>, HttpResponse);

fn accept(
    request: &HttpRequest,
    payload: web::Payload,
    shared: web::Data<Shared>,
    base: &'static str,
) -> Result<Accepted, Failure> {
    let protocols =
        header(request, "sec-websocket-protocol").into_iter().flat_map(|list| list.split(','));
    let protocols: Vec<_> = protocols.map(str::trim).collect();
    let token = find_token(request, &protocols, &shared);
    let caller = shared.admit_holder(request, token.as_deref(), Role::Client)?;
    let (limits, metrics) = (&shared.config().limits, &shared.operations.services.metrics);
    let slot = Slot::take(&shared.sockets, &metrics.open_sockets).ok_or_else(|| {
        GatewayError::Busy(format!(
            "{} sockets are open (limits.open_sockets)",
            limits.open_sockets
        ))
    })?;
    // A browser needs one of its protocols back, and better not the token.
    let protocol =
        protocols.iter().min_by_key(|protocol| Some(**protocol) == token.as_deref()).copied();
    let outgoing = Outgoing::new(limits.socket_buffer_bytes, metrics.clone());
    let (response, texts) = socket::accept((request, payload), protocol, outgoing.clone(), slot)
        .map_err(|error| Failure::NoUpgrade(error.to_string()))?;
    let (url, is_peer) = (shared.own_url(request), shared.visit(request).is_some());
    let visitor = Rc::new(Visitor { shared, caller, url, is_peer, base });
    let revoked =
        stream::once(visitor.clone().until_revoked(token)).map(|()| Some(Err(Closure::Revoked)));
    let incoming =
        stream::select(texts.map(|text| Some(Ok(text))).chain(stream::iter([None])), revoked);
    let incoming = incoming.scan((), |(), frame| std::future::ready(frame));
    Ok((visitor, incoming.boxed_local(), outgoing, response))
}

/// A browser cannot set a header on a WebSocket.
fn find_token(request: &HttpRequest, protocols: &[&str], shared: &Shared) -> Option<String> {
    let query = url::form_urlencoded::parse(request.query_string().as_bytes());
    let from_query = query.filter(|(name, _)| name == "token").map(|(_, token)| token.into_owned());
    let others = bearer(request).into_iter().chain(protocols.iter().copied()).map(str::to_owned);
    let tokens = &shared.settings.borrow().tokens;
    let is_known = |token: &String| !tokens.is_empty() && identify(tokens, Some(token)).is_some();
    others.chain(from_query).take(8).find(is_known)
}

impl Visitor {
    async fn until_revoked(self: Rc<Self>, token: Option<String>) {
        let mut settings = self.shared.settings.clone();
        let is_same =
            |now: Caller| (now.id, now.role) == (self.caller.id.clone(), self.caller.role);
        let revoked = settings
            .wait_for(|config| !identify(&config.tokens, token.as_deref()).is_some_and(is_same));
        if self.is_peer || revoked.await.is_err() {
            std::future::pending::<()>().await;
        }
    }

    fn count_request(&self) -> Result<(), GatewayError> {
        match self.is_peer {
            true => Ok(()),
            false => self
                .shared
                .operations
                .quota
                .count_request(&self.caller)
                .map_err(|error| GatewayError::Busy(error.to_string())),
        }
    }

    pub async fn open(
        self: Rc<Self>,
        endpoint: String,
        args: Value,
    ) -> Result<Items, GatewayError> {
        let Self { shared, caller, .. } = &*self;
        match endpoint.as_str() {
            "session/follow" => match peers::owner_of(shared, &addressed_session(&args)?).await? {
                Some(owner) => Ok(peers::stream(self, owner, endpoint, args)),
                None => Ok(shared.gateway.follow(caller, args).await?.boxed_local()),
            },
            "$events" => self.events(&args),
            _ => Err(GatewayError::not_offered(&endpoint)),
        }
    }

    fn events(self: Rc<Self>, args: &Value) -> Result<Items, GatewayError> {
        let subscribe = |client_id: &str| {
            self.shared.gateway.switchboard.subscribe(self.caller.clone(), client_id.to_owned())
        };
        if self.is_peer {
            return Ok(subscribe(args["clientId"].as_str().unwrap_or("peer"))?.boxed_local());
        }
        let client_id = Uuid::new_v4().to_string();
        let own = subscribe(&client_id)?.boxed_local();
        // dsh's clients expect `host`, but its paths are not theirs to know.
        let ready = json!({ "type": "ready", "clientId": client_id, "host": { "home": "" } });
        let others = peers::streams_of_all(self, "$events", json!({ "clientId": client_id }));
        Ok(stream::iter([Ok(ready.to_string())])
            .chain(stream::select(own, others.map(Ok)))
            .boxed_local())
    }
}
