//! The list of this node's sessions. The journal has those that are active, and dsh's list the older ones.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::views::{self, Pace, changes_of};
use crate::actors::directory::{Directory, Visibility};
use crate::actors::journal::Journal;
use crate::actors::pool::Pool;
use crate::actors::tasks::Tasks;
use crate::domain::caller::Caller;
use crate::domain::journal::digest::SessionState;
use crate::dsh::frames::Summary;
use crate::ids::{AgentId, CallerId, SessionId};
use crate::services::gateway::{GatewayError, Items, LocalGateway};
use crate::stores::{LoggedSession, SessionQuery};

const SHORTEST_PAUSE: Duration = Duration::from_millis(300);
/// For what gives no signal, such as the journal's trimming.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const MAX_LIMIT: u32 = 5000;

#[derive(Deserialize)]
pub struct Filter {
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
    agent: Option<AgentId>,
    state: SessionState,
    tokens: u64,
    active_at: i64,
    silent_since: Option<i64>,
}

impl Filter {
    fn fits(&self, id: &SessionId, title: Option<&str>) -> bool {
        let search = self.search.to_lowercase();
        title.into_iter().chain([id.as_str()]).any(|text| text.to_lowercase().contains(&search))
    }
}

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Origin {
    A2a,
    Gateway,
    Dsh,
    Webhook,
}

#[derive(Clone)]
pub struct SessionLists {
    pub gateway: LocalGateway,
    pub pool: Pool,
    pub journal: Journal,
    pub directory: Directory,
    pub tasks: Tasks,
    /// This node's id. Empty without a cluster.
    pub node: String,
}

impl SessionLists {
    pub fn watch(self, caller: Caller, mut wanted: Filter) -> Items {
        wanted.limit = wanted.limit.min(MAX_LIMIT);
        let mut in_dsh = None;
        let mut changes =
            vec![changes_of(self.journal.head()), changes_of(self.directory.changes())];
        changes.extend(self.pool.all().map(|homes| changes_of(homes.notices.changes())));
        views::paced(
            Pace { shortest: SHORTEST_PAUSE, longest: LONGEST_PAUSE, changes },
            async move || {
                if in_dsh.is_none() && self.pool.all().any(|homes| homes.check().is_ok()) {
                    in_dsh = Some(self.sessions_in_dsh(&caller, &wanted).await?);
                }
                let mut requests = BTreeMap::new();
                for homes in self.pool.all() {
                    let offered = homes.offered(&caller).await;
                    for offered in
                        offered.into_iter().filter(|offered| offered.audience.includes(&caller))
                    {
                        let root = self.directory.root_of(&offered.pending.session_id).await?;
                        requests.insert(offered.pending.request.request_id, root);
                    }
                }
                self.list(&caller, &wanted, in_dsh.as_deref().unwrap_or_default(), requests).await
            },
        )
    }

    async fn sessions_in_dsh(
        &self,
        caller: &Caller,
        wanted: &Filter,
    ) -> Result<Vec<LoggedSession>, GatewayError> {
        let fits = |session: &Summary| {
            !session.is_subagent()
                && wanted.fits(&session.session_id, session.projections.values.title.as_deref())
        };
        let sessions = self.gateway.list(caller, &fits, wanted.limit as usize + 1).await?;
        let lines = sessions.into_iter().map(|session| session.summary).map(|session| {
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
                touched_at: session.updated_at,
                next_seq: 0,
                has_gap: false,
            }
        });
        Ok(lines.collect())
    }

    async fn list(
        &self,
        caller: &Caller,
        wanted: &Filter,
        in_dsh: &[LoggedSession],
        requests: BTreeMap<String, SessionId>,
    ) -> Result<List, GatewayError> {
        let Visibility { own, hidden } = self.directory.visibility(caller).await?;
        let (own, running) = (own.map(Vec::from_iter), self.directory.running().await?);
        let waiting: Vec<_> = requests.values().cloned().collect();
        let also: Vec<_> =
            in_dsh.iter().map(|line| line.session_id.clone()).chain(waiting.clone()).collect();
        let (search, limit) =
            (&*wanted.search, wanted.limit.saturating_add(hidden.len() as u32 + 1));
        let mut found =
            self.journal.sessions(&SessionQuery { among: own.as_deref(), search, limit }).await?;
        found.extend(
            self.journal
                .sessions(&SessionQuery { among: Some(&also), search: "", limit: u32::MAX })
                .await?,
        );

        let (mut seen, ids_in_dsh) =
            (hidden, in_dsh.iter().map(|line| &line.session_id).collect::<HashSet<_>>());
        let mut found: Vec<_> = found
            .iter()
            .chain(in_dsh)
            .filter(|line| seen.insert(line.session_id.clone()))
            // dsh's list was read once, so the journal has the newer title.
            .filter(|line| match &line.title {
                Some(title) => wanted.fits(&line.session_id, Some(title)),
                None => {
                    ids_in_dsh.contains(&line.session_id) || wanted.fits(&line.session_id, None)
                }
            })
            .collect();
        found.sort_by_key(|line| Reverse((waiting.contains(&line.session_id), line.active_at)));
        let mut sessions = Vec::new();
        for line in found.iter().take(wanted.limit as usize) {
            let is_in_dsh = line.followed || ids_in_dsh.contains(&line.session_id);
            let live_state = match &line.session_id {
                id if waiting.contains(id) => Some(SessionState::Waiting),
                id => running.contains(id).then_some(SessionState::Running),
            };
            sessions.push(self.line(line, is_in_dsh, live_state).await?);
        }
        Ok(List {
            node: self.node.clone(),
            has_more: found.len() > sessions.len(),
            sessions,
            requests,
        })
    }

    async fn line(
        &self,
        session: &LoggedSession,
        is_in_dsh: bool,
        live_state: Option<SessionState>,
    ) -> Result<Line, GatewayError> {
        let id = &session.session_id;
        let (owner, agent) =
            self.tasks.context_of(id).await?.map(|context| (context.owner, context.agent)).unzip();
        let origin = match owner {
            Some(_) if self.directory.is_gateways(id).await? => Origin::Gateway,
            Some(_) => Origin::A2a,
            None if is_in_dsh => Origin::Dsh,
            None => Origin::Webhook,
        };
        let silent_since = session.silent_since().filter(|_| origin == Origin::Webhook);
        let state = live_state.unwrap_or(match session.state {
            SessionState::Running if origin != Origin::Webhook => SessionState::Idle,
            SessionState::Running if silent_since.is_some() => SessionState::Silent,
            logged => logged,
        });
        let LoggedSession { tokens, active_at, .. } = *session;
        Ok(Line {
            id: id.clone(),
            title: session.title.clone(),
            origin,
            owner,
            agent,
            state,
            tokens,
            active_at,
            silent_since,
        })
    }
}
