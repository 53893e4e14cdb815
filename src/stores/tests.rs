//! One suite for every task store.

use super::*;
use crate::a2a::{Task, TaskStatus};
use crate::domain::context::Namespace;
use crate::domain::task::tests::context;
use crate::ids::{AgentId, CallerId};

fn of(owner: &str) -> Namespace {
    Namespace { owner: named(owner), agent: AgentId::Default }
}

fn named(name: &str) -> CallerId {
    CallerId::from_stored(name)
}

fn write(owner: &str, id: &str, revision: u32, state: TaskState, at: i64) -> Write {
    let context = context(owner, &id[..1]);
    let status = TaskStatus { state, message: None, timestamp: Timestamp(at) };
    let task = Task { id: id.into(), context_id: context.id.clone(), status, ..Task::default() };
    let run = state.is_active().then(Default::default);
    let record = TaskRecord {
        context,
        task,
        created_at: Timestamp(0),
        revision,
        traceparent: None,
        is_in_langfuse: false,
        tenant: String::new(),
        run,
    };
    Write { record: Arc::new(record), message: None }
}

async fn for_each_store(test: impl AsyncFn(&dyn TaskStore)) {
    let folder = tempfile::tempdir().unwrap();
    test(&MemoryTasks::default()).await;
    let db = RelayDb::open(&folder.path().join("relay.db")).await.unwrap();
    test(&SqliteTasks::new(db, None)).await;
}

#[actix::test]
async fn a_late_write_changes_nothing() {
    for_each_store(async |store| {
        let state = async || store.get(&"a1".into()).await.unwrap().unwrap().task.status.state;
        let early = [
            write("ann", "a1", 2, TaskState::Working, 2),
            write("ann", "a1", 1, TaskState::Submitted, 1),
        ];
        store.write(&early).await.unwrap();
        assert_eq!(state().await, TaskState::Working);
        assert_eq!(
            store.sessions_with_unfinished_tasks().await.unwrap(),
            [(AgentId::Default, "ann.a".into())]
        );
        assert_eq!(
            store.unfinished(&"ann.a".into()).await.unwrap(),
            [TaskRecord::clone(&early[0].record)]
        );

        let late = [
            write("ann", "a1", 3, TaskState::Canceled, 3),
            write("ann", "a1", 4, TaskState::Working, 4),
        ];
        store.write(&late).await.unwrap();
        assert_eq!(state().await, TaskState::Canceled);
        assert!(store.sessions_with_unfinished_tasks().await.unwrap().is_empty());
    })
    .await;
}

#[actix::test]
async fn a_message_is_accepted_once_for_each_owner() {
    for_each_store(async |store| {
        let key = MessageKey { message_id: "m".into(), digest: "d".into() };
        let keyed = |owner, id| Write {
            message: Some(key.clone()),
            ..write(owner, id, 1, TaskState::Submitted, 1)
        };
        let written = store
            .write(&[keyed("ann", "a1"), keyed("ann", "b1"), keyed("bob", "a2")])
            .await
            .unwrap();
        assert_eq!(written, [Written::Done, Written::RepeatedMessage, Written::Done]);
        let late = Write {
            message: Some(MessageKey { message_id: "late".into(), ..key.clone() }),
            ..keyed("ann", "a1")
        };
        assert_eq!(store.write(&[late]).await.unwrap(), [Written::Overtaken]);
        assert_eq!(store.message(&of("ann"), "late").await.unwrap(), None);
        assert_eq!(store.message(&of("ann"), "m").await.unwrap().unwrap().task_id, "a1");
        assert_eq!(
            (
                store.get(&"b1".into()).await.unwrap(),
                store.context(&of("ann"), &"b".into()).await.unwrap()
            ),
            (None, None)
        );
        assert_eq!(
            store.context(&of("bob"), &"a".into()).await.unwrap(),
            Some(context("bob", "a"))
        );
        assert_eq!(store.context_of(&"ann.a".into()).await.unwrap().unwrap().owner, named("ann"));
    })
    .await;
}

#[actix::test]
async fn listing_filters_counts_and_pages_through_ties() {
    for_each_store(async |store| {
        use TaskState::{Completed, Working};
        let writes = [
            ("a1", 1, Working, 1),
            ("a2", 1, Working, 5),
            ("b1", 1, Working, 5),
            ("a1", 2, Completed, 5),
            ("b2", 1, Completed, 4),
        ];
        store
            .write(&writes.map(|(id, revision, state, at)| write("ann", id, revision, state, at)))
            .await
            .unwrap();
        store.write(&[write("bob", "a3", 1, Working, 9)]).await.unwrap();

        let all = || Query { namespace: of("ann"), limit: 2, ..Query::default() };
        let after = |id: &str| Some(Cursor { timestamp: Timestamp(5), task_id: id.into() });
        for (query, ids, total) in [
            (all(), &["b1", "a2"][..], 4),
            (Query { after: after("a2"), ..all() }, &["a1", "b2"], 4),
            (Query { state: Some(Working), ..all() }, &["b1", "a2"], 2),
            (Query { context_id: Some("b".into()), state: Some(Completed), ..all() }, &["b2"], 1),
            (Query { changed_since: Some(Timestamp(5)), after: after("a2"), ..all() }, &["a1"], 3),
            (Query { namespace: of("eve"), ..all() }, &[], 0),
        ] {
            let listing = store.list(&query).await.unwrap();
            let found: Vec<_> = listing.records.iter().map(|record| &*record.task.id).collect();
            assert_eq!((&found[..], listing.total), (ids, total), "{query:?}");
        }
    })
    .await;
}

#[actix::test]
async fn each_caller_and_agent_with_a_context_is_listed_once() {
    for_each_store(async |store| {
        assert_eq!(store.namespaces().await.unwrap(), []);
        let all = [("", "default"), ("ann", "a"), ("ann", "default"), ("bob", "a")]
            .map(|(owner, agent)| Namespace { owner: named(owner), agent: AgentId::new(agent) });
        for (number, Namespace { owner, agent }) in all.iter().chain(&all).cloned().enumerate() {
            let context = Context { owner, agent, ..context("x", &number.to_string()) };
            assert!(store.add_context(&context).await.unwrap());
        }
        let mut listed = store.namespaces().await.unwrap();
        listed.sort_by_key(|it| (it.owner.as_stored().to_owned(), it.agent.to_string()));
        assert_eq!(listed, all);
    })
    .await;
}
