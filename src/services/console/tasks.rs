//! A page of A2A tasks. An admin gets those of every caller, also of one whose token is gone.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::views::{self, Pace, changes_of};
use crate::a2a::{A2aError, Cursor, ListRequest, Task, TaskState};
use crate::actors::cluster::Cluster;
use crate::actors::tasks::Tasks;
use crate::config::{LiveSettings, Role};
use crate::domain::caller::Caller;
use crate::domain::context::Namespace;
use crate::ids::{AgentId, CallerId, ContextId, SessionId, TaskId};
use crate::services::a2a::A2aServices;
use crate::services::access::Requester;
use crate::services::gateway::{GatewayError, Items};
use crate::services::peers::Peers;
use crate::stores::StoreError;
use crate::text::excerpt;
use crate::time::Timestamp;

const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// Other nodes' writes give no signal.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const PAGE_SIZE: usize = 50;
/// After the console's own path.
pub const NAMESPACES_PATH: &str = "/api/namespaces";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Filter {
    /// As A2A 0.3 names it. Empty for all.
    state: String,
    /// The whole id of a task, a context or a session. Empty for all.
    search: String,
    page_token: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    tasks: Vec<Line>,
    total: u64,
    next_page_token: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    id: TaskId,
    owner: CallerId,
    agent: AgentId,
    context_id: ContextId,
    session_id: Option<SessionId>,
    state: &'static str,
    prompt: String,
    created_at: Option<Timestamp>,
    changed_at: Timestamp,
}

#[derive(Clone)]
pub struct TaskPages {
    pub a2a: A2aServices,
    pub tasks: Tasks,
    pub settings: LiveSettings,
    pub cluster: Option<Cluster>,
    pub peers: Peers,
}

impl TaskPages {
    pub fn watch(self, requester: Requester, wanted: Filter) -> Items {
        let changes = vec![changes_of(self.tasks.changes())];
        let pace = Pace { shortest: SHORTEST_PAUSE, longest: LONGEST_PAUSE, changes };
        views::paced(pace, async move || self.page(&requester, &wanted).await)
    }

    /// Each caller and agent with a context on any node. Only for an admin.
    pub async fn used_namespaces(
        &self,
        requester: &Requester,
    ) -> Result<Vec<Namespace>, StoreError> {
        let path = format!("{}{NAMESPACES_PATH}", super::PATH);
        let (others, _): (Vec<Vec<_>>, _) =
            self.peers.gather(self.cluster.as_ref(), requester, &path, &()).await;
        Ok([self.tasks.namespaces().await?, others.concat()].concat())
    }

    /// Those whose tasks the requester may see. A remote store may have a token's tasks that no node knows of.
    async fn namespaces(&self, requester: &Requester) -> Result<BTreeSet<Namespace>, StoreError> {
        let (caller, settings) = (&requester.caller, self.settings.borrow().clone());
        let others = settings
            .auth
            .tokens
            .iter()
            .filter(|token| caller.has(Role::Admin) && token.role != Role::Webhook);
        let owners =
            others.map(|token| CallerId::from_stored(&token.name)).chain([caller.id.clone()]);
        let at_each_agent = |owner: CallerId| {
            self.a2a
                .0
                .keys()
                .map(move |agent| Namespace { owner: owner.clone(), agent: agent.clone() })
        };
        let mut all: BTreeSet<_> =
            owners.flat_map(at_each_agent).filter(|it| caller.may_use(&it.agent)).collect();
        if caller.has(Role::Admin) {
            all.extend(self.used_namespaces(requester).await?);
        }
        Ok(all)
    }

    async fn page(&self, requester: &Requester, wanted: &Filter) -> Result<Page, GatewayError> {
        let (mut found, mut total, mut has_more) = (Vec::new(), 0, false);
        // A list may end early for its size.
        let mut known_to = None;
        let of_session = self.tasks.context_of(&wanted.search.as_str().into()).await?;
        let state = TaskState::from_label(&wanted.state);
        for namespace in self.namespaces(requester).await? {
            let Ok(service) = self.a2a.of(&namespace.agent) else { continue };
            let owner = &Caller::new(namespace.owner.clone(), Role::Client);
            if !wanted.search.is_empty() && wanted.page_token.is_empty() {
                match service.reader.load(owner, &wanted.search.as_str().into()).await {
                    Ok(record) if state.is_none_or(|it| it == record.task.status.state) => {
                        total += 1;
                        found.push((namespace.clone(), record.task));
                    }
                    Ok(_) | Err(A2aError::TaskNotFound(_)) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            let context = of_session.as_ref().filter(|it| it.namespace() == namespace);
            let request = ListRequest {
                status: state.unwrap_or_default(),
                context_id: context
                    .map_or_else(|| wanted.search.as_str().into(), |it| it.id.clone()),
                page_token: wanted.page_token.clone(),
                page_size: Some(PAGE_SIZE as i64),
                ..ListRequest::default()
            };
            let list = service.reader.list(owner, request, 0).await?;
            if !list.next_page_token.is_empty() {
                known_to = known_to.max(list.tasks.last().map(Cursor::at));
            }
            (total, has_more) =
                (total + list.total_size, has_more || !list.next_page_token.is_empty());
            found.extend(list.tasks.into_iter().map(|task| (namespace.clone(), task)));
            found.sort_by_cached_key(|(_, task)| Reverse(Cursor::at(task)));
            has_more |= found.len() > PAGE_SIZE;
            found.truncate(PAGE_SIZE);
        }
        found.retain(|(_, task)| Some(Cursor::at(task)) >= known_to);
        let next_page_token =
            found.last().filter(|_| has_more).map(|(_, last)| Cursor::at(last).token());
        let mut tasks = Vec::new();
        for (namespace, task) in found {
            tasks.push(self.task_line(namespace, task).await?);
        }
        Ok(Page { tasks, total, next_page_token })
    }

    async fn task_line(&self, namespace: Namespace, task: Task) -> Result<Line, GatewayError> {
        let context = self.tasks.context(&namespace, &task.context_id).await?;
        // A2A's task has no time of creation, but the ids that relays make begin with it.
        let made = Uuid::try_parse(&task.id)
            .ok()
            .and_then(|id| id.get_timestamp())
            .map(|time| time.to_unix());
        Ok(Line {
            owner: namespace.owner,
            agent: namespace.agent,
            session_id: context.map(|context| context.session_id),
            state: task.status.state.label(),
            prompt: task
                .history
                .first()
                .map(|first| excerpt(&first.text(), 200).into())
                .unwrap_or_default(),
            created_at: made
                .map(|(seconds, nanos)| Timestamp(0).plus(Duration::new(seconds, nanos))),
            changed_at: task.status.timestamp,
            id: task.id,
            context_id: task.context_id,
        })
    }
}
