//! Removes tasks, with their files, their archives and their copies in Redis or GCS.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use futures_util::future::try_join_all;

use super::{RemovalError, Remover, Report};
use crate::a2a::Cursor;
use crate::domain::task::TaskRecord;
use crate::ids::TaskId;
use crate::stores::gcs::ArchiveId;
use crate::stores::push::PushStore;
use crate::stores::remote::Scope;
use crate::time::Timestamp;

const PARALLEL_REQUESTS: usize = 8;

impl Remover {
    pub(super) async fn prune_tasks(
        &self,
        before: Timestamp,
        is_dry_run: bool,
        report: &mut Report,
    ) -> Result<(), RemovalError> {
        let mut after = None;
        loop {
            let found = self.tasks.ended_before(before, after.as_ref()).await?;
            let Some(last) = found.last() else { return Ok(()) };
            after = Some(Cursor::at(&last.task));
            let notifying = PushStore(self.db.clone()).waiting_among(&ids(&found)).await?;
            let (mut due, mut locks) = (Vec::new(), HashMap::new());
            for record in found.into_iter().filter(|it| !notifying.contains(&it.task.id)) {
                // In the plugin style a task that has ended can get another message.
                if !record.task.status.state.is_terminal() {
                    if let Entry::Vacant(place) = locks.entry(record.context.session_id.clone()) {
                        let Some(lock) = self.directory.try_lock(place.key()) else { continue };
                        place.insert(lock);
                    }
                    let stored = self.tasks.get(&record.task.id).await?;
                    if stored.is_none_or(|stored| stored.revision != record.revision) {
                        continue;
                    }
                }
                due.push(record);
            }
            if is_dry_run {
                due.iter().for_each(|record| report.add_task(record));
                report.add_files(self.files.remove_folders(&ids(&due), true).await);
            } else {
                self.remove_tasks(due, report).await?;
            }
        }
    }

    /// One whose context has an archive to upload is left for later.
    pub(super) async fn remove_tasks(
        &self,
        mut records: Vec<TaskRecord>,
        report: &mut Report,
    ) -> Result<(), RemovalError> {
        if records.is_empty() {
            return Ok(());
        }
        self.confirm_claims().await?;
        if let Some(archiver) = &self.archiver {
            let remove = async |record: &TaskRecord| {
                archiver.remove_archive(&record.context, &archive_of(record)).await
            };
            let mut outcomes = Vec::new();
            for chunk in records.chunks(PARALLEL_REQUESTS) {
                outcomes.extend(try_join_all(chunk.iter().map(remove)).await?);
            }
            let mut outcomes = outcomes.into_iter();
            records.retain(|_| outcomes.next() == Some(true));
        }
        let ids = ids(&records);
        let hashes = self.files.used_by(&ids).await?;
        PushStore(self.db.clone()).remove_tasks(&ids).await?;
        let mut paused = None;
        if let Some(publisher) = &self.publisher {
            paused = Some(publisher.pause().await);
            let remove = async |record: &TaskRecord| {
                publisher.remove(&scope_of(record), &record.task.id).await
            };
            for chunk in records.chunks(PARALLEL_REQUESTS) {
                try_join_all(chunk.iter().map(remove)).await?;
            }
        }
        self.tasks.remove(&records).await?;
        drop(paused);
        records.into_iter().for_each(|record| report.add_task(&record));
        report.add_files(self.files.remove_folders(&ids, false).await);
        report.add_files(self.files.remove_unused(&hashes, None).await?);
        Ok(())
    }
}

pub(super) fn archive_of(record: &TaskRecord) -> ArchiveId {
    ArchiveId { scope: scope_of(record), task_id: record.task.id.clone() }
}

pub(super) fn scope_of(record: &TaskRecord) -> Scope {
    Scope::of(&record.tenant, &record.context.namespace())
}

fn ids(records: &[TaskRecord]) -> Vec<TaskId> {
    records.iter().map(|record| record.task.id.clone()).collect()
}
