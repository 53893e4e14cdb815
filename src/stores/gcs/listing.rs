//! A page of tasks. GCS lists only by name, so every summary is read, and then only the page's objects.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use tracing::warn;

use super::bucket::Object;
use super::names::Folder;
use super::{GcsError, GcsTasks};
use crate::a2a::Cursor;
use crate::ids::TaskId;
use crate::stores::remote::{RemotePage, RemoteTask, Scope};
use crate::stores::{PAGE_BYTES, Query};

const PARALLEL_DOWNLOADS: usize = 16;

/// By task id. A task that does not match is `None`, and still hides an unscoped one of its id.
type Found = HashMap<TaskId, Option<(Cursor, Object)>>;

pub async fn page(store: &GcsTasks, scope: &Scope, query: &Query) -> Result<RemotePage, GcsError> {
    let mut found = Found::new();
    for folder in store.bucket.names.folders(scope) {
        scan(store, &folder, query, &mut found).await?;
    }
    let mut matching: Vec<_> = found.into_values().flatten().collect();
    let mut page = RemotePage { total: matching.len() as u64, ..RemotePage::default() };
    let is_ahead = |cursor: &Cursor| query.after.as_ref().is_none_or(|after| cursor < after);
    matching.retain(|(cursor, _)| is_ahead(cursor));
    matching.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));

    // What has changed or cannot be read is made up for, as a short page would pass for the last.
    while page.tasks.len() < query.limit && !matching.is_empty() {
        if page.tasks.iter().map(|it| it.task.size(0)).sum::<usize>() > PAGE_BYTES {
            page.is_cut = true;
            break;
        }
        let count = (query.limit - page.tasks.len()).min(PARALLEL_DOWNLOADS);
        let newest = matching.split_off(matching.len().saturating_sub(count));
        let downloads = stream::iter(newest).map(|(_, object)| store.read_or_skip(object));
        let read: Vec<_> = downloads.buffer_unordered(PARALLEL_DOWNLOADS).try_collect().await?;
        for task in read {
            match task.filter(|task| task.summary().matches(query)) {
                Some(task) if is_ahead(&Cursor::at(&task.task)) => page.tasks.push(task),
                Some(_) => {}
                None => page.total -= 1,
            }
        }
    }
    page.tasks.sort_by_cached_key(|RemoteTask { task, .. }| Reverse(Cursor::at(task)));
    Ok(page)
}

async fn scan(
    store: &GcsTasks,
    folder: &Folder,
    query: &Query,
    found: &mut Found,
) -> Result<(), GcsError> {
    let (glob, mut token, mut seen_tokens) = (folder.record_glob(), None, HashSet::new());
    loop {
        let listed = store.bucket.list(folder.prefix(), &glob, token.as_deref()).await?;
        let is_new_task = |object: &Object| {
            folder.task_id(&object.name).is_some_and(|id| !found.contains_key(id))
        };
        let objects: Vec<_> = listed.items.into_iter().filter(is_new_task).collect();
        let summarised = stream::iter(objects)
            .map(|object| async { store.summary(&object).await.map(|summary| (summary, object)) });
        let mut summarised = summarised.buffer_unordered(PARALLEL_DOWNLOADS);
        while let Some((summary, object)) = summarised.try_next().await? {
            let task_id = TaskId::from(folder.task_id(&object.name).unwrap_or_default());
            if summary.as_ref().is_some_and(|summary| summary.id != task_id) {
                warn!(
                    object = object.name,
                    "an object in GCS holds another task than it is named for"
                );
            }
            let summary = summary.filter(|summary| summary.id == task_id && summary.matches(query));
            found.insert(task_id, summary.map(|summary| (summary.cursor(), object)));
        }
        token = listed.next_page_token.filter(|token| !token.is_empty());
        match &token {
            None => return Ok(()),
            Some(token) if seen_tokens.insert(token.clone()) => {}
            Some(_) => return Err(GcsError::Unexpected("the same page of a listing twice")),
        }
    }
}
