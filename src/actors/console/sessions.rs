//! The list of this node's sessions. The journal has those that are active, and dsh's list the older ones.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Console, keep_looking};
use crate::actors::gateway::mux::Items;
use crate::config::Role;
use crate::domain::journal::digest::SessionState;
use crate::dsh::frames::Summary;
use crate::gateway::GatewayError;
use crate::ids::{CallerId, SessionId};
use crate::stores::{LoggedSession, SessionQuery};

const PAUSE: Duration = Duration::from_millis(300);
/// Looks that may pass without a sign of change, since a delete gives none.
const QUIET_LOOKS: u32 = 10;
const MAX_LIMIT: u32 = 5000;

#[derive(Deserialize)]
pub struct Wanted {
    #[serde(default)]
    search: String,
    limit: u32,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct List {
    node: String,
    sessions: Vec<Line>,
    has_more: bool,
    /// The session in whose conversation each waiting request is shown.
    requests: BTreeMap<String, SessionId>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    id: SessionId,
    title: Option<String>,
    origin: Origin,
    owner: Option<CallerId>,
    state: SessionState,
    tokens: u64,
    active_at: i64,
}

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Origin {
    A2a,
    Gateway,
    Dsh,
    Webhook,
}

impl Console {
    pub fn sessions(self, mut wanted: Wanted) -> Items {
        wanted.limit = wanted.limit.min(MAX_LIMIT);
        let (mut in_dsh, mut last_sign, mut quiet) = (None, None, 0);
        keep_looking(PAUSE, async move || {
            let services = self.gateway.services();
            if in_dsh.is_none() && services.dsh.connection().is_ok() {
                (in_dsh, last_sign) = (Some(self.sessions_in_dsh(&wanted).await?), None);
            }
            let offers = self.gateway.switchboard.offers_for(&self.caller).into_iter();
            let requests: BTreeMap<_, _> = offers
                .map(|offer| {
                    (offer.request.request_id, services.directory.root_of(&offer.session_id))
                })
                .collect();
            let sign = Some((
                *services.journal.head.borrow(),
                services.metrics.dsh_frames.get(),
                requests.clone(),
            ));
            quiet = if sign == last_sign { (quiet + 1) % QUIET_LOOKS } else { 0 };
            last_sign = sign;
            match quiet {
                0 => self
                    .list(&wanted, in_dsh.as_deref().unwrap_or_default(), requests)
                    .await
                    .map(Some),
                _ => Ok(None),
            }
        })
    }

    async fn sessions_in_dsh(&self, wanted: &Wanted) -> Result<Vec<LoggedSession>, GatewayError> {
        let (list, search) = (self.gateway.list(&self.caller).await?, wanted.search.to_lowercase());
        let sessions =
            list.items.iter().filter_map(|json| serde_json::from_str::<Summary>(json.get()).ok());
        let lines = sessions.filter(|session| !session.is_subagent()).map(|session| {
            let values = session.projections.values;
            let counts =
                values.token_usage.as_object().into_iter().flat_map(|usage| usage.values());
            LoggedSession {
                session_id: session.session_id,
                tokens: counts.filter_map(Value::as_u64).fold(0, u64::saturating_add),
                title: values.title,
                state: SessionState::Idle,
                active_at: session.updated_at,
                followed: true,
            }
        });
        let matches = |line: &LoggedSession| {
            line.title
                .as_deref()
                .into_iter()
                .chain([line.session_id.as_str()])
                .any(|text| text.to_lowercase().contains(&search))
        };
        Ok(lines.filter(matches).take(wanted.limit as usize + 1).collect())
    }

    async fn list(
        &self,
        wanted: &Wanted,
        in_dsh: &[LoggedSession],
        requests: BTreeMap<String, SessionId>,
    ) -> Result<List, GatewayError> {
        let services = self.gateway.services();
        let own = match self.caller.has(Role::Admin) {
            true => None,
            false => Some(services.tasks.store.sessions_of(&self.caller.id).await?),
        };
        let hidden: HashSet<_> =
            services.directory.store.hidden_sessions(&self.caller.id).await?.into_iter().collect();
        let waiting: Vec<_> = requests.values().cloned().collect();
        let also: Vec<_> =
            in_dsh.iter().map(|line| line.session_id.clone()).chain(waiting.clone()).collect();
        let (search, limit) =
            (&*wanted.search, wanted.limit.saturating_add(hidden.len() as u32 + 1));
        let mut found = services
            .journal
            .store
            .sessions(&SessionQuery { among: own.as_deref(), search, limit })
            .await?;
        found.extend(
            services
                .journal
                .store
                .sessions(&SessionQuery { among: Some(&also), search, limit: u32::MAX })
                .await?,
        );

        let (mut seen, ids_in_dsh) =
            (hidden, in_dsh.iter().map(|line| &line.session_id).collect::<HashSet<_>>());
        let mut found: Vec<_> = found
            .iter()
            .chain(in_dsh)
            .filter(|line| seen.insert(line.session_id.clone()))
            .collect();
        found.sort_by_key(|line| Reverse((waiting.contains(&line.session_id), line.active_at)));
        let mut sessions = Vec::new();
        for line in found.iter().take(wanted.limit as usize) {
            let is_in_dsh = line.followed || ids_in_dsh.contains(&line.session_id);
            sessions.push(self.line(line, is_in_dsh, waiting.contains(&line.session_id)).await?);
        }
        let node =
            services.cluster.as_ref().map(|cluster| cluster.id().to_owned()).unwrap_or_default();
        Ok(List { node, has_more: found.len() > sessions.len(), sessions, requests })
    }

    async fn line(
        &self,
        session: &LoggedSession,
        is_in_dsh: bool,
        is_waiting: bool,
    ) -> Result<Line, GatewayError> {
        let (services, id) = (self.gateway.services(), &session.session_id);
        let owner = services.tasks.store.session_owner(id).await?;
        let origin = match owner {
            Some(_) if services.directory.store.is_gateways(id).await? => Origin::Gateway,
            Some(_) => Origin::A2a,
            None if is_in_dsh => Origin::Dsh,
            None => Origin::Webhook,
        };
        let state = match session.state {
            _ if is_waiting => SessionState::Waiting,
            _ if services.directory.is_running(id) => SessionState::Running,
            SessionState::Running if origin != Origin::Webhook => SessionState::Idle,
            logged => logged,
        };
        let LoggedSession { tokens, active_at, .. } = *session;
        Ok(Line {
            id: id.clone(),
            title: session.title.clone(),
            origin,
            owner,
            state,
            tokens,
            active_at,
        })
    }
}
