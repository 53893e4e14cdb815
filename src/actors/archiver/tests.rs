use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::FutureExt;

use super::*;
use crate::domain::context::Namespace;
use crate::domain::task::Context;
use crate::ids::CallerId;
use crate::stores::gcs::mock::{BUCKET, MockGcs};
use crate::testing::{Stores, until};

struct Node {
    archiver: Archiver,
    folder: tempfile::TempDir,
    may_write: Arc<AtomicBool>,
    _stores: Stores,
}

impl Node {
    async fn start(mock: &MockGcs) -> Self {
        Self::start_in(tempfile::tempdir().unwrap(), mock).await
    }

    async fn start_in(folder: tempfile::TempDir, mock: &MockGcs) -> Self {
        let settings = Gcs { bucket: BUCKET.into(), endpoint: mock.url.clone(), ..Gcs::default() };
        let (stores, may_write) = (Stores::open().await, Arc::new(AtomicBool::new(true)));
        let flag = may_write.clone();
        let fence: Fence =
            Arc::new(move || std::future::ready(flag.load(Ordering::SeqCst)).boxed());
        let archiver = Archiver::start(
            &stores.group,
            &settings,
            folder.path(),
            (stores.journal.clone(), KeptArchives(stores.db.clone())),
            fence,
            Arc::default(),
        );
        Self { archiver: archiver.unwrap(), folder, may_write, _stores: stores }
    }

    fn context(&self, id: &str) -> Context {
        let workspace = self.folder.path().join("workspaces").join(id);
        Context {
            agent: Default::default(),
            owner: CallerId::from_stored("ann"),
            id: id.into(),
            session_id: id.into(),
            workspace,
        }
    }

    /// Leaves the task's id in the workspace, and packs it.
    async fn end_task(&self, context_id: &str, task_id: &str) {
        let context = self.context(context_id);
        fs::create_dir_all(&context.workspace).unwrap();
        fs::write(context.workspace.join("last"), task_id).unwrap();
        self.archiver
            .pack((&context, Workspace::at(&context.workspace)), "", &task_id.into(), None)
            .await;
    }

    async fn restore(&self, context: &Context) -> Result<Option<TaskId>, RestoreError> {
        self.archiver.restore(context, &Workspace::at(&context.workspace)).await
    }

    async fn delete_and_restore(&self, context_id: &str) -> Option<String> {
        let context = self.context(context_id);
        _ = fs::remove_dir_all(&context.workspace);
        let task_id = self.restore(&context).await.unwrap().map(|id| id.to_string());
        assert_eq!(fs::read_to_string(context.workspace.join("last")).ok(), task_id);
        task_id
    }

    async fn has_waiting(&self, count: usize) {
        let files = || fs::read_dir(self.folder.path().join("archives")).unwrap().count();
        until("the spool has that many", async || {
            files() == count && self.archiver.metrics.archives_waiting.get() == count as i64
        })
        .await;
    }
}

#[actix::test]
async fn archives_arrive_in_order_at_gcs_pace_and_another_node_restores_the_newest() {
    let mock = MockGcs::start();
    let (node, other) = (Node::start(&mock).await, Node::start(&mock).await);
    assert_eq!(other.delete_and_restore("c").await, None);
    for task_id in ["first", "first", "second"] {
        node.end_task("c", task_id).await;
        node.has_waiting(0).await;
    }
    assert_eq!((mock.names().len(), mock.state().throttled), (3, 0));

    let context = other.context("c");
    let (a, b) = tokio::join!(other.restore(&context), other.restore(&context));
    let restored: Vec<_> = [a, b].into_iter().filter_map(Result::unwrap).collect();
    assert_eq!(restored, ["second"]);
    assert_eq!(fs::read_dir(context.workspace.parent().unwrap()).unwrap().count(), 1);
    let bobs =
        Context { owner: CallerId::from_stored("bob"), id: "c".into(), ..other.context("bobs") };
    assert_eq!(other.restore(&bobs).await.unwrap(), None);
}

#[actix::test]
async fn an_outage_keeps_only_the_newest_and_a_restart_uploads_it() {
    let (down, up) = (MockGcs::start(), MockGcs::start());
    down.set_outage(true);
    let node = Node::start(&down).await;
    for task_id in ["t1", "t2", "t3", "t.4"] {
        node.end_task("c", task_id).await;
    }
    node.has_waiting(1).await;
    assert_eq!(node.delete_and_restore("c").await.unwrap(), "t.4");
    assert!(node.restore(&node.context("other")).await.unwrap_err().is_outage());

    fs::write(node.folder.path().join("archives/draft-half"), "").unwrap();
    let node = Node::start_in(node.folder, &up).await;
    node.has_waiting(0).await;
    assert_eq!(node.delete_and_restore("c").await.unwrap(), "t.4");
}

#[actix::test]
async fn a_fenced_node_writes_nothing_and_never_what_it_forgot() {
    let mock = MockGcs::start();
    let node = Node::start(&mock).await;
    node.may_write.store(false, Ordering::SeqCst);
    node.end_task("moved", "t1").await;
    node.end_task("kept", "t2").await;
    node.archiver.forget(&node.context("moved")).await;
    node.has_waiting(1).await;
    assert_eq!(mock.state().requests, 0);

    node.may_write.store(true, Ordering::SeqCst);
    node.has_waiting(0).await;
    assert_eq!(node.delete_and_restore("moved").await, None);
    assert_eq!(node.delete_and_restore("kept").await.unwrap(), "t2");
}

#[actix::test]
async fn one_stuck_upload_holds_up_no_other() {
    let mock = MockGcs::start();
    mock.state().hangs_on = Some("/stuck/".to_owned());
    let node = Node::start(&mock).await;
    node.end_task("a", "stuck").await;
    node.end_task("b", "free").await;
    until("one is uploaded", async || mock.names().len() == 2).await;
    node.has_waiting(1).await;
    assert_eq!(node.archiver.metrics.archive_errors.get(), 0);
}

#[actix::test]
async fn a_damaged_archive_is_no_outage_and_leaves_no_workspace() {
    let mock = MockGcs::start();
    let node = Node::start(&mock).await;
    let missing = node.context("missing");
    node.archiver.pack((&missing, Workspace::at(&missing.workspace)), "", &"t0".into(), None).await;
    node.end_task("c", "t").await;
    node.has_waiting(0).await;
    assert_eq!(node.archiver.metrics.archive_errors.get(), 0);
    let name = format!(
        "tasks/{}/t/workspace.tar.gz",
        Scope::of("", &Namespace { owner: CallerId::from_stored("ann"), ..Namespace::default() })
    );
    mock.state().objects.get_mut(&name).unwrap().content.pop();

    let context = node.context("c");
    fs::remove_dir_all(&context.workspace).unwrap();
    assert!(!node.restore(&context).await.unwrap_err().is_outage());
    assert_eq!(fs::read_dir(context.workspace.parent().unwrap()).unwrap().count(), 0);
    mock.state().objects.remove(&name);
    assert!(matches!(node.restore(&context).await, Err(RestoreError::Gone(_))));
}
