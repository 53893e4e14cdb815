//! A page of A2A tasks. An admin gets those of every token.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Console, keep_looking};
use crate::a2a::{Cursor, ListRequest, Task, TaskState};
use crate::actors::gateway::mux::Items;
use crate::config::Role;
use crate::domain::caller::Caller;
use crate::gateway::GatewayError;
use crate::ids::{CallerId, ContextId, SessionId, TaskId};
use crate::text::excerpt;
use crate::time::Timestamp;

const PAUSE: Duration = Duration::from_millis(500);
/// Looks that may pass without a write, since other nodes' writes give no sign.
const QUIET_LOOKS: u32 = 20;
const PAGE_SIZE: usize = 50;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Wanted {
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
    context_id: ContextId,
    session_id: Option<SessionId>,
    state: &'static str,
    prompt: String,
    created_at: Option<Timestamp>,
    changed_at: Timestamp,
}

impl Console {
    pub fn tasks(self, wanted: Wanted) -> Items {
        let (mut last_writes, mut quiet) = (None, 0);
        keep_looking(PAUSE, async move || {
            let writes = Some(self.gateway.services().metrics.task_store_writes.get());
            quiet = if writes == last_writes { (quiet + 1) % QUIET_LOOKS } else { 0 };
            last_writes = writes;
            if quiet == 0 { self.page(&wanted).await.map(Some) } else { Ok(None) }
        })
    }

    /// The callers whose tasks this token may see and cancel.
    pub fn task_owners(&self) -> Vec<Caller> {
        let tokens = &self.settings.borrow().tokens;
        let others = tokens
            .iter()
            .filter(|token| self.caller.has(Role::Admin) && token.role != Role::Webhook);
        let names: BTreeSet<_> = others
            .map(|token| CallerId::from_stored(&token.name))
            .chain([self.caller.id.clone()])
            .collect();
        names.into_iter().map(|name| Caller::new(name, Role::Client)).collect()
    }

    async fn page(&self, wanted: &Wanted) -> Result<Page, GatewayError> {
        let (mut found, mut total, mut has_more) = (Vec::new(), 0, false);
        for owner in self.task_owners() {
            let request = ListRequest {
                status: TaskState::from_label(&wanted.state).unwrap_or_default(),
                context_id: wanted.context_id.clone(),
                page_token: wanted.page_token.clone(),
                page_size: Some(PAGE_SIZE as i64),
                ..ListRequest::default()
            };
            let list = self.gateway.operations.list(&owner, request).await?;
            (total, has_more) =
                (total + list.total_size, has_more || !list.next_page_token.is_empty());
            found.extend(list.tasks.into_iter().map(|task| (owner.id.clone(), task)));
        }
        found.sort_by_cached_key(|(_, task)| Reverse(Cursor::at(task)));
        has_more |= found.len() > PAGE_SIZE;
        found.truncate(PAGE_SIZE);
        let next_page_token =
            found.last().filter(|_| has_more).map(|(_, last)| Cursor::at(last).token());
        let mut tasks = Vec::new();
        for (owner, task) in found {
            tasks.push(self.task_line(owner, task).await?);
        }
        Ok(Page { tasks, total, next_page_token })
    }

    async fn task_line(&self, owner: CallerId, task: Task) -> Result<Line, GatewayError> {
        let context = self.gateway.services().tasks.store.context(&owner, &task.context_id).await?;
        // A2A's task has no time of creation, but the ids that relays make begin with it.
        let made = Uuid::try_parse(&task.id)
            .ok()
            .and_then(|id| id.get_timestamp())
            .map(|time| time.to_unix());
        Ok(Line {
            owner,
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
