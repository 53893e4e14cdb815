//! Gives each browser its share of the link's `$events`.
//!
//! A request waits in dsh, since the link leaves it unanswered, and is offered to every stream that
//! opens meanwhile. A stream that falls [`NEWS_CAPACITY`] items behind is ended.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use actix::prelude::*;
use futures_util::Stream;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::broadcast;
use tracing::warn;

use crate::actors::Services;
use crate::actors::link::{Connection, HostNews, Standing};
use crate::actors::registry::{Observe, Registry};
use crate::config::Approvals;
use crate::domain::caller::Audience;
use crate::domain::caller::Caller;
use crate::dsh::frames::Summary;
use crate::dsh::request::{Ask, Decision, Verdict};
use crate::dsh::{Address, DshError};
use crate::gateway::GatewayError;
use crate::ids::SessionId;

const NEWS_CAPACITY: usize = 16_384;

#[derive(Clone)]
pub struct Switchboard(Arc<Shared>);

struct Shared {
    services: Services,
    registry: Addr<Registry>,
    /// `None` while the link is down. News is sent under this lock, so a new stream misses nothing.
    offers: Mutex<Option<Vec<Offer>>>,
    news: broadcast::Sender<Arc<News>>,
}

#[derive(Clone)]
pub struct Offer {
    pub standing: Standing,
    pub audience: Audience,
}

enum News {
    /// `except` is the `clientId` of a stream that is not to get it.
    Item {
        json: Arc<str>,
        audience: Audience,
        except: String,
    },
    LinkDown,
}

struct Operator;

impl Actor for Operator {
    type Context = Context<Self>;
}

impl Switchboard {
    pub fn start(services: Services, registry: Addr<Registry>) -> Self {
        let mut from_link = services.dsh.watch_host();
        let news = broadcast::Sender::new(NEWS_CAPACITY);
        let switchboard =
            Self(Arc::new(Shared { services, registry, offers: Mutex::default(), news }));
        let working = switchboard.clone();
        Operator::create(|ctx| {
            ctx.spawn(fut::wrap_future(async move {
                while let Some(news) = from_link.recv().await {
                    working.take(news).await;
                }
            }));
            Operator
        });
        switchboard
    }

    /// The items of one `$events` stream, after `ready`.
    pub fn subscribe(
        &self,
        caller: Caller,
        client_id: String,
    ) -> Result<impl Stream<Item = Result<String, GatewayError>> + use<>, GatewayError> {
        let offers = self.offers();
        let visible = offers.as_ref().ok_or_else(|| self.link_down())?.iter();
        let visible = visible.filter(|offer| offer.audience.includes(&caller));
        let standing: Vec<_> = visible.map(|offer| offer.standing.json.to_string()).collect();
        let (mut news, switchboard) = (self.0.news.subscribe(), self.clone());
        Ok(async_stream::try_stream! {
            for json in standing {
                yield json;
            }
            loop {
                match &*news.recv().await.map_err(|_| super::fell_behind())? {
                    News::Item { json, audience, except } if audience.includes(&caller) && *except != client_id => {
                        yield json.to_string();
                    }
                    News::Item { .. } => {}
                    News::LinkDown => Err(switchboard.link_down())?,
                }
            }
        })
    }

    pub fn offers_for(&self, caller: &Caller) -> Vec<Standing> {
        let offers = self.offers();
        let visible = offers.iter().flatten().filter(|offer| offer.audience.includes(caller));
        visible.map(|offer| offer.standing.clone()).collect()
    }

    pub fn find(&self, request_id: &str) -> Result<Option<Offer>, GatewayError> {
        let offers = self.offers();
        let mut offers = offers.as_ref().ok_or_else(|| self.link_down())?.iter();
        Ok(offers.find(|offer| offer.standing.request.request_id == request_id).cloned())
    }

    /// As dsh does, it tells every stream but the one that answered.
    pub fn settle(&self, request_id: &str, answered_by: &str) {
        let is_it = |offer: &mut Offer| offer.standing.request.request_id == request_id;
        for Offer { audience, .. } in
            self.offers().iter_mut().flat_map(|offers| offers.extract_if(.., is_it))
        {
            let json = json!({ "type": "cancel", "eventId": request_id }).to_string().into();
            self.send(News::Item { json, audience, except: answered_by.to_owned() });
        }
    }

    /// Tells those who could see a session that it is gone.
    pub fn announce_removal(&self, session_id: &SessionId, audience: Audience) {
        let json = json!({ "type": "emit", "event": "api-session/removed", "args": [session_id] });
        self.send(News::Item { json: json.to_string().into(), audience, except: String::new() });
    }

    async fn take(&self, news: HostNews) {
        match news {
            HostNews::Up(connection) => {
                *self.offers() = Some(Vec::new());
                if let Err(error) = self.read_sessions(&connection).await {
                    warn!(%error, "cannot read dsh's sessions");
                }
            }
            HostNews::Down => {
                if self.offers().take().is_some() {
                    self.send(News::LinkDown);
                }
            }
            HostNews::Emitted { event, args, json } => {
                let session_id = self.note(&event, &args);
                if let Some(session_id) =
                    session_id.as_ref().filter(|_| event == "api-session/status")
                {
                    self.stop_if_deleted(session_id).await;
                }
                if let Some(session_id) = session_id.filter(|_| self.0.news.receiver_count() > 0) {
                    let audience = self.audience(&session_id).await;
                    self.send(News::Item { json, audience, except: String::new() });
                }
            }
            HostNews::Asked(standing) if self.decides(&standing).await => {}
            HostNews::Asked(standing) => {
                let (json, audience) =
                    (standing.json.clone(), self.audience(&standing.session_id).await);
                if let Some(offers) = &mut *self.offers() {
                    offers.push(Offer { standing, audience: audience.clone() });
                    self.send(News::Item { json, audience, except: String::new() });
                }
            }
            HostNews::Settled(request_id) => self.settle(&request_id, ""),
        }
    }

    async fn read_sessions(&self, connection: &Connection) -> Result<(), DshError> {
        let (sessions, directory) =
            (connection.client.sessions().await?, &self.0.services.directory);
        directory.forget_running();
        for session in sessions {
            directory.learn(&session);
            if session.running {
                directory.set_running(&session.session_id, true);
            }
        }
        Ok(())
    }

    /// Returns the session that the event is about. dsh's other events are about the machine.
    fn note(&self, event: &str, args: &[Value]) -> Option<SessionId> {
        let (directory, first) = (&self.0.services.directory, args.first()?);
        if event == "api-session/added" {
            let session = Summary::deserialize(first).ok()?;
            directory.learn(&session);
            return Some(session.session_id);
        }
        let session_id =
            &SessionId::from(first.as_str().filter(|_| event.starts_with("api-session/"))?);
        if matches!(event, "api-session/status" | "api-session/removed") {
            let is_running = args.get(1) == Some(&Value::Bool(true));
            if is_running && directory.has_browser_turn(session_id) {
                // Without `dsh.follow`, nothing else would bring the turn to the journal.
                self.0.registry.do_send(Observe(Address::session(session_id)));
            }
            directory.set_running(session_id, is_running);
        }
        Some(session_id.clone())
    }

    /// dsh opens turns by itself, as when a job ends or a subagent is stopped.
    async fn stop_if_deleted(&self, session_id: &SessionId) {
        let Services { directory, dsh, .. } = &self.0.services;
        if directory.is_running(session_id)
            && directory.store.is_deleted(session_id).await.unwrap_or(false)
            && let Ok(link) = dsh.connection()
        {
            drop(link.client.cancel_turn(session_id).await);
        }
    }

    /// Applies `agent.approvals` to the sessions and turns of browsers. Tasks see to their own.
    async fn decides(&self, Standing { session_id, request, .. }: &Standing) -> bool {
        let Services { config, directory, dsh, .. } = &self.0.services;
        let decision = match (config.agent.approvals, &request.ask) {
            (Approvals::Allow, Ask::Approval(_)) => Decision::AllowedOnce,
            (Approvals::Reject, Ask::Approval(_)) => Decision::Rejected,
            _ => return false,
        };
        let root = directory.root_of(session_id);
        let is_ours = directory.has_browser_turn(&root)
            || directory.store.is_gateways(&root).await.unwrap_or(false);
        let Some(link) = dsh.connection().ok().filter(|_| is_ours) else { return false };
        let verdict = Verdict::Approval(decision);
        let answered = link.client.answer(&link.client_id, &request.request_id, &verdict).await;
        answered.inspect(|()| dsh.withdraw_request(&request.request_id)).is_ok()
    }

    /// If the owner cannot be read, only admins hear of it.
    async fn audience(&self, session_id: &SessionId) -> Audience {
        let audience = self.0.services.directory.audience(session_id).await;
        audience.inspect_err(|error| warn!("{error}")).unwrap_or_default()
    }

    fn link_down(&self) -> GatewayError {
        self.0.services.dsh.connection().err().unwrap_or(DshError::NotRunning).into()
    }

    fn send(&self, news: News) {
        let _ = self.0.news.send(Arc::new(news));
    }

    fn offers(&self) -> MutexGuard<'_, Option<Vec<Offer>>> {
        self.0.offers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
