//! Erases a context or a caller: all that retention would remove, at once, and the mirror's rows too. An owner's
//! deletion takes the same steps, but leaves what the team's sinks have or have yet to get.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::contexts::{roots_of, sessions_of};
use super::place::{Family, Place};
use super::tasks::scope_of;
use super::{RemovalError, Remover, Report};
use crate::actors::pool::{LeaseRequest, Purpose};
use crate::actors::session::{Ask, Until};
use crate::domain::context::Namespace;
use crate::domain::mirror::{AGENT, CALLER, PARENT, stored_session_id};
use crate::domain::task::{Context, TaskRecord};
use crate::ids::{AgentId, CallerId, ContextId, SessionId};
use crate::offload::blocking;
use crate::stores::bundles::Bundles;
use crate::stores::dsh_home::Unwanted;
use crate::stores::gcs::ArchiveId;
use crate::stores::remote::{RemoteTask, Scope};
use crate::stores::trash::Trash;
use crate::stores::uploads::Uploads;
use crate::stores::{Query, REMOVAL_BATCH, RewriteIf};

/// For a message that is being taken, and for a turn to stop.
const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Erasure {
    pub caller: CallerId,
    /// Without it, all agents, or for a context the default one.
    pub agent: Option<AgentId>,
    /// Without it, all that the caller has.
    pub context_id: Option<ContextId>,
}

#[derive(Clone, Copy, PartialEq)]
enum Reach {
    /// The sessions are hidden, and their rows in the mirror marked as deleted.
    Deletion,
    Erasure,
}

impl Remover {
    pub async fn delete(&self, namespace: &Namespace, id: &ContextId) -> Report {
        let mut report = Report::default();
        let deleting = async {
            // What may take long comes before the lock, for which all other removals wait.
            let known = self.tasks.context(namespace, id).await?;
            if let Some(context) = &known {
                self.cancel_tasks(&context.session_id).await?;
            }
            if known.is_some() || self.directory.removed_at(namespace, id).await?.is_some() {
                let _alone = self.searches.lock().await;
                self.erase_contexts(namespace, Some(id), Reach::Deletion, &mut report).await?;
            }
            self.erase_tasks(namespace, Some(id), &mut report).await?;
            self.erase_archive(namespace, id, &mut report).await
        };
        if let Err(error) = deleting.await {
            report.add_problem(error.to_string());
        }
        self.count(&report);
        report
    }

    /// It can be repeated, and must be if it reports a problem.
    pub async fn erase(&self, erasure: &Erasure) -> Report {
        let (_alone, mut report) = (self.searches.lock().await, Report::default());
        if let Err(error) = self.erase_everywhere(erasure, &mut report).await {
            report.add_problem(format!("not all is erased: {error}"));
        }
        self.count(&report);
        report
    }

    async fn erase_everywhere(
        &self,
        erasure: &Erasure,
        report: &mut Report,
    ) -> Result<(), RemovalError> {
        let Erasure { caller, agent, context_id } = erasure;
        let only = agent.clone().or(context_id.as_ref().map(|_| AgentId::Default));
        let mut agents = BTreeSet::from_iter(only.clone());
        if only.is_none() {
            let used = self.tasks.namespaces().await?.into_iter().filter(|it| it.owner == *caller);
            agents.extend(
                used.map(|it| it.agent).chain(self.config.all_agents().map(|it| it.id.clone())),
            );
        }
        let mut has_earlier_sessions = context_id.is_none();
        for agent in agents {
            let namespace = Namespace { owner: caller.clone(), agent };
            if let Some(id) = context_id {
                has_earlier_sessions = self.directory.removed_at(&namespace, id).await?.is_some();
            }
            self.erase_contexts(&namespace, context_id.as_ref(), Reach::Erasure, report).await?;
            self.erase_tasks(&namespace, context_id.as_ref(), report).await?;
            if let Some(id) = context_id {
                self.erase_archive(&namespace, id, report).await?;
            }
        }
        if has_earlier_sessions {
            self.erase_from_mirror(caller, only.as_ref(), context_id.as_ref()).await?;
        }
        // An erasure that was cut off has left these.
        report.add_files(self.files.remove_all_unused(None).await?);
        if !self.db.give_back_space(RewriteIf::Quick).await? {
            report.add_problem(
                "relay.db has to be written anew to lose what it has deleted; run dsh-relay prune"
                    .into(),
            );
        }
        self.db.wipe_log().await?;
        Ok(self.mirror.wipe().await?)
    }

    async fn erase_contexts(
        &self,
        namespace: &Namespace,
        only: Option<&ContextId>,
        reach: Reach,
        report: &mut Report,
    ) -> Result<(), RemovalError> {
        let mut roots = self
            .tasks
            .sessions_of(&namespace.owner, Some(std::slice::from_ref(&namespace.agent)))
            .await?;
        roots.retain(|root| only.is_none_or(|id| namespace.is_session_of(id, root)));
        let (mut locks, mut place) =
            (Vec::new(), self.place_of(namespace, &self.tasks.shared_workspaces().await?));
        for root in &roots {
            let lock = timeout(PATIENCE, self.directory.lock(root)).await;
            locks.push(lock.map_err(|_| RemovalError::InUse("a message to it is being taken"))?);
            self.cancel_tasks(root).await?;
        }
        // A caller's sandbox goes whole, so its worker is simply stopped.
        let sandbox = place.sandbox.clone().filter(|_| only.is_none());
        let _suspended = match place.home.take_if(|_| sandbox.is_some()) {
            Some(home) => Some(home.suspend().await?),
            None => None,
        };
        // First, so that nothing that its agent has put there is read.
        if let Some(folder) = sandbox.map(|it| it.path) {
            let trash = Trash::inside(folder.parent().unwrap_or(&folder));
            report.bytes +=
                blocking(move || trash.take_path(&folder).and_then(|()| trash.empty())).await?;
        }
        let mut families = Vec::new();
        for root in &roots {
            let context = self.tasks.context_of(root).await?;
            // One that is detached has been deleted before.
            if let Some(context) = context
                .filter(|it| reach == Reach::Erasure || !it.is_detached() || place.has_files_of(it))
            {
                families.push(self.family_of(context).await?);
            }
        }
        if !families.is_empty() {
            self.erase_families(&place, families, reach, report).await?;
        }
        let (bundles, owner, id) =
            (Bundles::new(&self.config.data_dir), namespace.clone(), only.cloned());
        blocking(move || bundles.remove(&owner, id.as_ref())).await?;
        if only.is_none() {
            Uploads { db: self.db.clone(), namespace: namespace.clone() }.forget_all().await?;
        }
        Ok(())
    }

    async fn cancel_tasks(&self, session_id: &SessionId) -> Result<(), RemovalError> {
        // The last first, or cancelling the running one would start the next.
        let mut unfinished = self.tasks.unfinished(session_id).await?;
        unfinished.sort_by_key(|record| Reverse(record.created_at));
        for record in unfinished {
            drop(self.registry.ask(Ask::Cancel(record), None, Until::Terminal).await);
        }
        let ended = async {
            while !self.tasks.unfinished(session_id).await?.is_empty() {
                sleep(POLL).await;
            }
            Ok(())
        };
        timeout(PATIENCE, ended).await.map_err(|_| RemovalError::InUse("a task has not stopped"))?
    }

    async fn erase_families(
        &self,
        place: &Place,
        families: Vec<Family>,
        reach: Reach,
        report: &mut Report,
    ) -> Result<(), RemovalError> {
        // Only a dsh that runs can drop their schedules.
        let request = LeaseRequest::new(Purpose::Call, &CallerId::Anonymous, &SessionId::default());
        let worker = match place.home.as_ref().filter(|_| self.config.dsh.enabled) {
            Some(home) => Some(home.lease(request).await?),
            None => None,
        };
        let owners = Vec::from_iter(families.first().map(|it| it.context.owner.clone()));
        if place.dsh_home.is_none() {
            self.directory.delete(&sessions_of(&families), &owners).await?;
            for connection in worker.iter().flat_map(|worker| worker.link.connection()) {
                for root in roots_of(&families) {
                    drop(connection.client.cancel_turn(&root).await);
                }
            }
        }
        let discarded = {
            let _sweeps = place.pause_sweeps().await;
            let freeing = async {
                loop {
                    let mut free = families.clone();
                    let withdrawn = place.withdraw(&mut free, true).await?;
                    if free.len() == families.len() {
                        return Ok::<_, RemovalError>(withdrawn);
                    }
                    drop(withdrawn);
                    sleep(POLL).await;
                }
            };
            let _withdrawn = timeout(PATIENCE, freeing)
                .await
                .map_err(|_| RemovalError::InUse("dsh has not let go of it"))??;
            let mut stopped = Vec::new();
            for family in &families {
                stopped.push(self.family_of(family.context.clone()).await?);
            }
            // The ledger keeps what they have spent, and can tell whose that was only until now.
            self.journal.flush().await?;
            self.events.catch_up().await?;
            if reach == Reach::Deletion {
                self.directory.delete(&sessions_of(&stopped), &owners).await?;
            }
            report.add_files(
                place
                    .remove_uploads(Unwanted::Of(sessions_of(&stopped).into_iter().collect()))
                    .await?,
            );
            self.discard(place, stopped, report).await?
        };
        if reach == Reach::Deletion {
            discarded.iter().for_each(|family| report.add_context(&family.context));
            let place = place.clone();
            report.bytes += blocking(move || place.empty_trash()).await?;
            return Ok(());
        }
        let sessions = sessions_of(&discarded);
        self.journal.flush().await?;
        self.journal_store.remove_content(&sessions).await?;
        self.journal_store.remove_spans(&sessions).await?;
        self.mirror.erase(sessions.iter().map(stored_session_id).collect()).await?;
        self.finish(place, &discarded, report).await
    }

    async fn erase_tasks(
        &self,
        namespace: &Namespace,
        only: Option<&ContextId>,
        report: &mut Report,
    ) -> Result<(), RemovalError> {
        let mut scopes = HashSet::from([Scope::of("", namespace)]);
        let remove = async |records: Vec<TaskRecord>| {
            if records.iter().any(|record| record.run.is_some()) {
                return Err(RemovalError::InUse("a new task has come meanwhile"));
            }
            scopes.extend(records.iter().map(scope_of));
            self.remove_tasks(records, report).await
        };
        self.each_page(namespace, only, remove).await?;
        let Some(publisher) = &self.publisher else { return Ok(()) };
        // Those that only the remote store has, as after the loss of a disk.
        self.confirm_claims().await?;
        for scope in scopes {
            let mut query =
                Query { context_id: only.cloned(), limit: REMOVAL_BATCH, ..Query::default() };
            while let page = publisher.list(&scope, &query).await?.tasks
                && let Some(last) = page.last()
            {
                query.after = Some(crate::a2a::Cursor::at(&last.task));
                for RemoteTask { task, .. } in page {
                    if self.tasks.get(&task.id).await?.is_some() {
                        return Err(RemovalError::InUse("a new task has come meanwhile"));
                    }
                    if let Some(archiver) = &self.archiver {
                        let Namespace { owner, agent } = namespace.clone();
                        let (session_id, workspace) = Default::default();
                        let context =
                            Context { owner, agent, id: task.context_id, session_id, workspace };
                        let archive = ArchiveId { scope: scope.clone(), task_id: task.id.clone() };
                        archiver.remove_context(&context, &[archive]).await?;
                    }
                    publisher.remove(&scope, &task.id).await?;
                    // The node that has it counts it.
                    let maker = self.cluster.as_ref().and_then(|it| it.maker_of(&task.id));
                    report.tasks += u64::from(maker.is_none());
                }
            }
        }
        Ok(())
    }

    /// For a context that only the bucket has, as after the loss of a disk.
    async fn erase_archive(
        &self,
        namespace: &Namespace,
        id: &ContextId,
        report: &mut Report,
    ) -> Result<(), RemovalError> {
        let Some(archiver) = &self.archiver else { return Ok(()) };
        let (Namespace { owner, agent }, (session_id, workspace)) =
            (namespace.clone(), Default::default());
        let context = Context { owner, agent, id: id.clone(), session_id, workspace };
        if self.tasks.context(namespace, id).await?.is_none() {
            self.confirm_claims().await?;
            report.contexts += u64::from(archiver.remove_context(&context, &[]).await?);
        }
        Ok(())
    }

    /// For the sessions that retention has removed. Only their rollups still say whose they were.
    async fn erase_from_mirror(
        &self,
        caller: &CallerId,
        agent: Option<&AgentId>,
        context_id: Option<&ContextId>,
    ) -> Result<(), RemovalError> {
        let (mut own, mut after) = (Vec::new(), String::new());
        while let page = self.mirror.owned_rollups(after).await?
            && let Some(last) = page.last()
        {
            after = last.id.clone();
            for rollup in page {
                let text = |key| rollup.metadata.get(key).and_then(serde_json::Value::as_str);
                if text(CALLER) == Some(caller.as_stored())
                    && agent.is_none_or(|it| text(AGENT) == Some(it.as_str()))
                {
                    own.push((rollup.session_id.clone(), text(PARENT).map(str::to_owned)));
                }
            }
        }
        let namespace =
            Namespace { owner: caller.clone(), agent: agent.cloned().unwrap_or_default() };
        let mut found = HashSet::new();
        while let more = Vec::from_iter(own.extract_if(.., |(id, parent)| {
            context_id.is_none_or(|context| namespace.is_session_of(context, id))
                || parent.as_ref().is_some_and(|parent| found.contains(parent))
        })) && !more.is_empty()
        {
            found.extend(more.into_iter().map(|(id, _)| id));
        }
        Ok(self.mirror.erase(found.into_iter().collect()).await?)
    }
}
