use std::io::Write;

use serde_json::json;

use super::mock::{BUCKET, MockGcs};
use super::*;
use crate::a2a::Cursor;
use crate::config::Gcs;
use crate::domain::context::Namespace;
use crate::ids::CallerId;
use crate::stores::Query;
use crate::stores::remote::{Mark, RemoteTask, RemoteTasks, Scope};

fn settings(mock: &MockGcs, prefix: &str) -> Gcs {
    Gcs {
        bucket: BUCKET.into(),
        prefix: prefix.into(),
        endpoint: mock.url.clone(),
        ..Gcs::default()
    }
}

fn store(mock: &MockGcs, prefix: &str) -> GcsTasks {
    GcsTasks::new(Bucket::new(&settings(mock, prefix)).unwrap())
}

fn unpaced_mock() -> MockGcs {
    let mock = MockGcs::start();
    mock.state().limits_writes = false;
    mock
}

/// Its time is its revision.
fn task(id: &str, state: u8, revision: u32) -> RemoteTask {
    let status = json!({"state": state, "timestamp": crate::time::Timestamp(revision.into())});
    let task = serde_json::from_value(json!({"id": id, "contextId": "c", "status": status}));
    let mark = Mark { writer: "w".into(), revision, unfinished: state < 3 };
    RemoteTask { task: task.unwrap(), mark: Some(mark) }
}

fn zipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

async fn list(store: &GcsTasks, query: Query) -> (Vec<String>, u64) {
    let page = store.list(&Scope::of("", &Namespace::default()), &query).await.unwrap();
    (page.tasks.into_iter().map(|found| found.task.id.to_string()).collect(), page.total)
}

#[tokio::test]
async fn a_late_write_loses_also_when_the_writers_cache_is_stale() {
    let (mock, scope) = (
        unpaced_mock(),
        Scope::of("", &Namespace { owner: CallerId::from_stored("ann"), ..Namespace::default() }),
    );
    let (first, second) = (store(&mock, "tasks"), store(&mock, "tasks"));
    first.put(&scope, &task("t", 1, 1)).await.unwrap();
    second.put(&scope, &task("t", 2, 5)).await.unwrap();
    first.put(&scope, &task("t", 2, 2)).await.unwrap();
    assert_eq!(mock.state().failed_preconditions, 1);
    assert_eq!(first.get(&scope, &"t".into()).await.unwrap(), Some(task("t", 2, 5)));

    first.put(&scope, &task("t", 3, 6)).await.unwrap();
    second.put(&scope, &task("t", 2, 7)).await.unwrap();
    assert_eq!(second.get(&scope, &"t".into()).await.unwrap(), Some(task("t", 3, 6)));

    mock.state().objects.clear();
    first.put(&scope, &task("t", 3, 6)).await.unwrap();
    assert_eq!(second.get(&scope, &"t".into()).await.unwrap(), Some(task("t", 3, 6)));
}

#[tokio::test]
async fn an_id_cannot_reach_into_another_scope() {
    let (mock, anns) = (
        unpaced_mock(),
        Scope::of("", &Namespace { owner: CallerId::from_stored("ann"), ..Namespace::default() }),
    );
    let store = store(&mock, "");
    store.put(&anns, &task("t ?#%2F+é", 3, 1)).await.unwrap();
    assert_eq!(mock.names(), [format!("{anns}/t ?#%2F+é/metadata.json.gz")]);
    assert!(store.get(&anns, &"t ?#%2F+é".into()).await.unwrap().is_some());
    let requests = mock.state().requests;
    for id in [&format!("{anns}/t ?#%2F+é"), "", "..", "a\nb", &"x".repeat(1024)] {
        assert_eq!(
            store.get(&Scope::of("", &Namespace::default()), &id.into()).await.unwrap(),
            None
        );
    }
    assert_eq!(mock.state().requests, requests);
}

#[tokio::test]
async fn a_listing_merges_both_folders_and_downloads_old_records_once() {
    for (prefix, root) in [("", ""), ("a[1]/b", "a[1]/b/")] {
        let (mock, scope) = (unpaced_mock(), Scope::of("", &Namespace::default()));
        let store = store(&mock, prefix);
        mock.state().page_size = 2;
        for (id, revision) in [("a", 1), ("b", 2), ("c", 2), ("both", 3), ("broken", 8)] {
            store.put(&scope, &task(id, 3, revision)).await.unwrap();
        }
        store
            .put(
                &Scope::of(
                    "",
                    &Namespace { owner: CallerId::from_stored("ann"), ..Namespace::default() },
                ),
                &task("anns", 3, 9),
            )
            .await
            .unwrap();
        store.remember("metadata.json.gz", 0).await.unwrap();
        for (id, revision) in [("old", 4), ("both", 7)] {
            let json = task(id, 6, revision).encode();
            mock.insert(&format!("{root}{id}/metadata.json.gz"), zipped(json.as_bytes()), None);
        }
        mock.insert(&format!("{root}junk/metadata.json.gz"), b"junk".to_vec(), None);
        let broken = format!("{root}{scope}/broken/metadata.json.gz");
        mock.state().objects.get_mut(&broken).unwrap().content = zipped(b"{");

        let first = list(&store, Query { limit: 3, ..Query::default() }).await;
        assert_eq!(first, (["old", "both", "c"].map(String::from).into(), 5));
        mock.state().downloads.clear();
        let after = Some(Cursor::at(&task("c", 3, 2).task));
        assert_eq!(list(&store, Query { limit: 3, after, ..Query::default() }).await.0, ["b", "a"]);
        assert_eq!(mock.state().downloads.len(), 2);
        let state = Some(crate::a2a::TaskState::InputRequired);
        let waiting = list(&store, Query { limit: 9, state, ..Query::default() }).await;
        assert_eq!(waiting, (vec!["old".to_owned()], 1));
        assert_eq!(store.get(&scope, &"both".into()).await.unwrap(), Some(task("both", 3, 3)));
    }
}

#[tokio::test]
async fn a_record_that_is_replaced_while_it_is_read_comes_with_its_own_mark() {
    let (mock, scope) = (unpaced_mock(), Scope::of("", &Namespace::default()));
    let store = store(&mock, "tasks");
    store.put(&scope, &task("t", 2, 1)).await.unwrap();
    let listed = store.bucket.object(&mock.names()[0]).await.unwrap().unwrap();
    store.put(&scope, &task("t", 3, 2)).await.unwrap();
    assert_eq!(store.read(listed).await.unwrap(), Some(task("t", 3, 2)));
}

#[tokio::test]
async fn a_summary_that_is_too_long_is_left_out_and_the_task_is_still_listed() {
    let (mock, mut long) = (unpaced_mock(), task("t", 3, 1));
    long.task.context_id = "c".repeat(4096).into();
    store(&mock, "tasks").put(&Scope::of("", &Namespace::default()), &long).await.unwrap();
    assert_eq!(mock.object(&mock.names()[0]).unwrap().summary, None);
    assert_eq!(list(&store(&mock, "tasks"), Query { limit: 1, ..Query::default() }).await.0, ["t"]);
}

#[tokio::test]
async fn a_relay_is_remembered_by_the_bucket() {
    let mock = unpaced_mock();
    let (first, second) = (store(&mock, "tasks"), store(&mock, "tasks"));
    assert!(!second.remembers("r", 0).await.unwrap());
    first.remember("r", 0).await.unwrap();
    first.remember("r", 0).await.unwrap();
    assert!(second.remembers("r", 0).await.unwrap());
    assert!(!second.remembers("other", 0).await.unwrap());
    mock.set_outage(true);
    assert!(second.remembers("r", 0).await.unwrap());
}

#[tokio::test]
async fn the_check_leaves_nothing_behind_and_says_how_to_mend_a_refusal() {
    let mock = MockGcs::start();
    let bucket = Bucket::new(&settings(&mock, "tasks")).unwrap();
    bucket.check().await.unwrap();
    assert!(mock.names().is_empty());
    for (status, remedy) in [(401, "key_file"), (403, "objectUser"), (404, "tasks.gcs.bucket")] {
        mock.state().fault = Some(status);
        let problem = bucket.check().await.unwrap_err().to_string();
        assert!(problem.contains(remedy), "{problem}");
    }
}

#[test]
fn a_bad_key_file_is_named_and_not_quoted() {
    let folder = tempfile::tempdir().unwrap();
    let key =
        |uri| json!({"token_uri": uri, "client_email": "e", "private_key": "hush"}).to_string();
    let texts =
        [None, Some("\"hush\"".to_owned()), Some(key("a b")), Some(key("http://127.0.0.1"))];
    for text in texts {
        let key_file = folder.path().join("key.json");
        text.inspect(|text| std::fs::write(&key_file, text).unwrap());
        let settings = Gcs { key_file, endpoint: "http://127.0.0.1".into(), ..Gcs::default() };
        let problem = Bucket::new(&settings).err().unwrap().to_string();
        assert!(problem.contains("tasks.gcs.key_file") && !problem.contains("hush"), "{problem}");
    }
}

#[test]
fn unzipping_stops_at_the_limit() {
    assert_eq!(tasks::gunzip(&zipped(&[0; 1000]), 1000).unwrap().len(), 1000);
    assert!(tasks::gunzip(&zipped(&[0; 1001]), 1000).is_err());
}

#[tokio::test]
async fn an_upload_goes_on_from_what_gcs_has_and_starts_over_when_it_has_expired() {
    let (mock, file) = (MockGcs::start(), tempfile::NamedTempFile::new().unwrap());
    let content: Vec<u8> = (0..9 << 20).map(|n: u32| (n % 251) as u8).collect();
    std::fs::write(&file, &content).unwrap();
    let archives = Archives::new(Bucket::new(&settings(&mock, "tasks")).unwrap());
    let id = ArchiveId { scope: Scope::of("", &Namespace::default()), task_id: "t".into() };
    let mut upload = archives.upload(&id, file.path()).unwrap();
    archives.advance(&mut upload).await.unwrap();
    mock.state().uploads.clear();
    archives.advance(&mut upload).await.unwrap_err();
    assert!(!upload.has_begun());

    mock.state().cuts_chunks_at = Some(256 << 10);
    archives.advance(&mut upload).await.unwrap();
    let problem = archives.advance(&mut upload).await.unwrap_err().to_string();
    assert_eq!(problem, "GCS answered 503 Service Unavailable");
    mock.state().cuts_chunks_at = None;
    while !upload.is_done() {
        archives.advance(&mut upload).await.unwrap();
    }
    assert!(mock.object(&mock.names()[0]).unwrap().content == content);
    assert_eq!(mock.state().chunks, [256 << 10, 8 << 20, 768 << 10]);
}
