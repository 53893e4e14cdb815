//! A page of A2A tasks. An admin gets those of every token.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::views::{self, Pace, changes_of};
use crate::a2a::{Cursor, ListRequest, Task, TaskState};
use crate::actors::tasks::Tasks;
use crate::config::{LiveSettings, Role};
use crate::domain::caller::Caller;
use crate::domain::context::Namespace;
use crate::ids::{AgentId, CallerId, ContextId, SessionId, TaskId};
use crate::services::a2a::A2aServices;
use crate::services::gateway::{GatewayError, Items};
use crate::text::excerpt;
use crate::time::Timestamp;

const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// Other nodes' writes give no signal.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const PAGE_SIZE: usize = 50;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Filter {
    /// As A2A 0.3 names it. Empty for all.
    state: String,
    context_id: ContextId,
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
}

impl TaskPages {
    pub fn watch(self, caller: Caller, wanted: Filter) -> Items {
        let changes = vec![changes_of(self.tasks.changes())];
        let pace = Pace { shortest: SHORTEST_PAUSE, longest: LONGEST_PAUSE, changes };
        views::paced(pace, async move || self.page(&caller, &wanted).await)
    }

    /// The callers whose tasks this one may see and cancel.
    pub fn owners(&self, caller: &Caller) -> Vec<Caller> {
        let tokens = &self.settings.borrow().tokens;
        let others =
            tokens.iter().filter(|token| caller.has(Role::Admin) && token.role != Role::Webhook);
        let names: BTreeSet<_> = others
            .map(|token| CallerId::Named(token.name.as_str().into()))
            .chain([caller.id.clone()])
            .collect();
        names.into_iter().map(|name| Caller::new(name, Role::Client)).collect()
    }

    async fn page(&self, caller: &Caller, wanted: &Filter) -> Result<Page, GatewayError> {
        let (mut found, mut total, mut has_more) = (Vec::new(), 0, false);
        let owners = self.owners(caller);
        for (owner, service) in
            owners.iter().flat_map(|owner| self.a2a.0.values().map(move |service| (owner, service)))
        {
            let request = ListRequest {
                status: TaskState::from_label(&wanted.state).unwrap_or_default(),
                context_id: wanted.context_id.clone(),
                page_token: wanted.page_token.clone(),
                page_size: Some(PAGE_SIZE as i64),
                ..ListRequest::default()
            };
            let list = service.reader.list(owner, request).await?;
            (total, has_more) =
                (total + list.total_size, has_more || !list.next_page_token.is_empty());
            found.extend(
                list.tasks
                    .into_iter()
                    .map(|task| (service.reader.agent.namespace(&owner.id), task)),
            );
        }
        found.sort_by_cached_key(|(_, task)| Reverse(Cursor::at(task)));
        has_more |= found.len() > PAGE_SIZE;
        found.truncate(PAGE_SIZE);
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
