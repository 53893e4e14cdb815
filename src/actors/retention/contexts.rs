//! Removes contexts, with their workspaces, their archives, and dsh's sessions and uploads.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::place::{Family, Place};
use super::tasks::archive_of;
use super::{RemovalError, Remover, Report};
use crate::a2a::Cursor;
use crate::domain::context::{Context, Namespace};
use crate::domain::task::TaskRecord;
use crate::ids::{ContextId, SessionId};
use crate::offload::blocking;
use crate::stores::dsh_home::{DshHome, Unwanted};
use crate::stores::files::Removed;
use crate::stores::trash::size_of;
use crate::stores::uploads;
use crate::stores::{Query, REMOVAL_BATCH};
use crate::time::Timestamp;

/// All other removals wait meanwhile.
const SANDBOX_SEARCH: Duration = Duration::from_mins(1);

impl Remover {
    pub(super) async fn prune_contexts(
        &self,
        before: Timestamp,
        is_dry_run: bool,
        report: &mut Report,
    ) -> Result<(), RemovalError> {
        let (mut after, shared) = (SessionId::default(), self.tasks.shared_workspaces().await?);
        loop {
            let found = self.tasks.contexts_before(before, &after).await?;
            let Some(last) = found.last() else { return Ok(()) };
            after = last.session_id.clone();
            let mut idle = BTreeMap::<_, Vec<_>>::new();
            for context in found {
                let family = self.family_of(context).await?;
                if self.is_idle(&family, before).await? {
                    idle.entry(family.context.namespace()).or_default().push(family);
                }
            }
            for (namespace, families) in idle {
                let place = self.place_of(&namespace, &shared);
                if is_dry_run {
                    families.iter().for_each(|it| report.add_context(&it.context));
                    let paths = Vec::from_iter(
                        families.iter().flat_map(|it| place.workspace_of(&it.context)),
                    );
                    report.bytes +=
                        blocking(move || paths.iter().map(|it| size_of(it)).sum::<u64>()).await;
                } else if let Err(error) = self.remove_idle(&place, families, before, report).await
                {
                    report.add_problem(format!(
                        "cannot remove contexts of the agent {}: {error}",
                        namespace.agent
                    ));
                }
            }
        }
    }

    pub(super) async fn family_of(&self, context: Context) -> Result<Family, RemovalError> {
        let subagents = self.directory.descendants(&context.session_id).await?.into_iter();
        let sessions =
            [context.session_id.clone()].into_iter().chain(subagents.map(|it| it.id)).collect();
        Ok(Family { context, sessions })
    }

    async fn remove_idle(
        &self,
        place: &Place,
        families: Vec<Family>,
        since: Timestamp,
        report: &mut Report,
    ) -> Result<(), RemovalError> {
        if !self.is_up_to_date(place).await? {
            return Ok(());
        }
        let discarded = {
            let _sweeps = place.pause_sweeps().await;
            let lock = |family: Family| {
                Some((self.directory.try_lock(&family.context.session_id)?, family))
            };
            let (_locks, mut families): (Vec<_>, Vec<_>) =
                families.into_iter().filter_map(lock).unzip();
            let _withdrawn = place.withdraw(&mut families, false).await?;
            self.journal.flush().await?;
            // Nothing can begin in them any more, but something may have since they were found.
            let mut idle = Vec::new();
            for family in families {
                let family = self.family_of(family.context).await?;
                if self.is_idle(&family, since).await? {
                    idle.push(family);
                }
            }
            let idle = self.idle_in_attached_dsh(place, idle, since).await?;
            self.discard(place, idle, report).await?
        };
        if place.dsh_home.is_some() {
            self.journal_store.remove_content(&sessions_of(&discarded)).await?;
        }
        self.finish(place, &discarded, report).await
    }

    /// From here on, a message with one of these context ids starts afresh. The caller holds their locks, and has
    /// paused the sweeps.
    pub(super) async fn discard(
        &self,
        place: &Place,
        families: Vec<Family>,
        report: &mut Report,
    ) -> Result<Vec<Family>, RemovalError> {
        if families.is_empty() {
            return Ok(families);
        }
        let contexts =
            Vec::from_iter(families.iter().map(|it| &it.context).filter(|it| !it.is_detached()));
        if let Some(archiver) = &self.archiver {
            self.confirm_claims().await?;
            for context in &contexts {
                let mut archives = Vec::new();
                let collect = async |records: Vec<TaskRecord>| {
                    archives.extend(records.iter().map(archive_of));
                    Ok(())
                };
                self.each_page(&context.namespace(), Some(&context.id), collect).await?;
                archiver.remove_context(context, &archives).await?;
            }
        }
        let gone = if place.dsh_home.is_some() { sessions_of(&families) } else { Vec::new() };
        self.directory.note_removal(&contexts, &gone).await?;
        self.tasks.detach(&roots_of(&families)).await?;
        let place = place.clone();
        let (discarded, problems) = blocking(move || place.discard(families)).await?;
        problems.into_iter().for_each(|problem| report.add_problem(problem));
        Ok(discarded)
    }

    pub(super) async fn finish(
        &self,
        place: &Place,
        families: &[Family],
        report: &mut Report,
    ) -> Result<(), RemovalError> {
        let (emptied, is_attached) = (place.clone(), place.dsh_home.is_none());
        report.bytes += blocking(move || emptied.empty_trash()).await?;
        if !is_attached {
            self.journal_store.forget(&sessions_of(families)).await?;
        }
        self.tasks.remove_contexts(&roots_of(families), is_attached).await?;
        families.iter().for_each(|family| report.add_context(&family.context));
        Ok(())
    }

    /// Of this node's tasks, newest first.
    pub(super) async fn each_page(
        &self,
        namespace: &Namespace,
        context_id: Option<&ContextId>,
        mut take: impl AsyncFnMut(Vec<TaskRecord>) -> Result<(), RemovalError>,
    ) -> Result<(), RemovalError> {
        let (namespace, context_id) = (namespace.clone(), context_id.cloned());
        let mut query = Query { namespace, context_id, limit: REMOVAL_BATCH, ..Query::default() };
        loop {
            let records = self.tasks.list(&query).await?.records;
            let Some(last) = records.last() else { return Ok(()) };
            query.after = Some(Cursor::at(&last.task));
            take(records).await?;
        }
    }

    pub(super) async fn prune_uploads(
        &self,
        before: Timestamp,
        report: &mut Report,
    ) -> Result<(), RemovalError> {
        uploads::forget_before(&self.db, before).await?;
        for home in self.pool.all().flat_map(|homes| homes.all()) {
            let place = self.place_of(&home.namespace(), &[]);
            let _sweeps = place.pause_sweeps().await;
            match place.remove_uploads(Unwanted::UnusedSince(before)).await {
                Ok(removed) => report.add_files(removed),
                Err(error) => report.add_problem(format!(
                    "cannot remove uploads of the agent {}: {error}",
                    home.id.agent
                )),
            }
        }
        Ok(())
    }
}

impl Place {
    pub async fn pause_sweeps(&self) -> Option<impl Sized> {
        Some(self.home.as_ref()?.pause_sweeps().await)
    }

    /// Leaves those in `families` that no dsh has any more, and that none gets until the result is dropped.
    pub async fn withdraw(
        &self,
        families: &mut Vec<Family>,
        by_force: bool,
    ) -> Result<Option<impl Sized + use<>>, RemovalError> {
        let Some(home) = self.home.as_ref().filter(|home| home.is_launched()) else {
            return Ok(None);
        };
        let (withdrawn, free) = home.withdraw(roots_of(families), by_force).await?;
        families.retain(|family| free.contains(&family.context.session_id));
        Ok(Some(withdrawn))
    }

    /// The sweeps must be paused, so that no session is parked while the logs are read.
    pub async fn remove_uploads(&self, unwanted: Unwanted) -> std::io::Result<Removed> {
        let Some(path): Option<PathBuf> = self.dsh_home.clone() else {
            return Ok(Removed::default());
        };
        let deadline = self.sandbox.as_ref().map(|_| Instant::now() + SANDBOX_SEARCH);
        let found = blocking(move || {
            let Some(mut home) = DshHome::open(&path)? else { return Ok(None) };
            home.deadline = deadline;
            home.unused_uploads(&unwanted).map(|unused| Some((home, unused)))
        });
        let Some((dsh_home, unused)) = found.await? else { return Ok(Removed::default()) };
        let _no_uploads = match self.home.as_ref().filter(|_| !unused.is_empty()) {
            Some(home) => Some(home.pause_uploads().await),
            None => None,
        };
        blocking(move || dsh_home.remove_uploads(&unused)).await
    }
}

pub(super) fn roots_of(families: &[Family]) -> Vec<SessionId> {
    families.iter().map(|family| family.context.session_id.clone()).collect()
}

pub(super) fn sessions_of(families: &[Family]) -> Vec<SessionId> {
    families.iter().flat_map(|family| family.sessions.clone()).collect()
}
