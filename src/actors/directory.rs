//! Whose each session is, and which are running. A subagent belongs to the owner of its root.
//!
//! The actor holds only the running sessions, and the parents that are not yet saved. Owners, parents and
//! deletions are in `relay.db`. Parents are learned from dsh alone, since a webhook can claim any.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use backon::Retryable;
use tokio::sync::{oneshot, watch};
use tracing::warn;

use super::group::ActorGroup;
use super::mailbox::{Stopped, ask};
use super::tasks::Tasks;
use crate::config::Role;
use crate::domain::caller::{Audience, Caller};
use crate::domain::context::{self, Namespace};
use crate::domain::task::prompt::session_references;
use crate::dsh::frames::Summary;
use crate::ids::{CallerId, ContextId, SessionId, WorkerId};
use crate::locks::{Exclusive, KeyedLocks, Shared};
use crate::retry;
use crate::stores::{SessionStore, StoreError, Subagent};
use crate::time::Timestamp;

/// dsh reports that a prompted session is running well within this.
const TURN_START: Duration = Duration::from_secs(5);

/// The handle on the directory.
#[derive(Clone)]
pub struct Directory {
    actor: Addr<DirectoryActor>,
    store: SessionStore,
    tasks: Tasks,
    changed: watch::Sender<()>,
    /// Whoever begins work in a session shares its lock, and whoever removes it has that alone.
    locks: KeyedLocks<SessionId>,
}

/// What one session is doing.
#[derive(Clone, Copy, Debug)]
pub struct Activity {
    pub is_running: bool,
    /// A browser has begun its current turn.
    pub has_browser_turn: bool,
}

/// The root sessions that one caller may see.
pub struct Visibility {
    /// `None` for an admin, who may see anyone's.
    pub own: Option<HashSet<SessionId>>,
    pub hidden: HashSet<SessionId>,
}

impl Visibility {
    pub fn includes(&self, root: &SessionId) -> bool {
        self.own.as_ref().is_none_or(|own| own.contains(root)) && !self.hidden.contains(root)
    }
}

impl Directory {
    pub fn start(group: &ActorGroup, store: SessionStore, tasks: Tasks) -> Self {
        let changed = watch::Sender::new(());
        let actor = DirectoryActor {
            running: HashMap::new(),
            turns: HashMap::new(),
            changed: changed.clone(),
            unsaved_parents: Arc::default(),
            store: store.clone(),
        };
        Self {
            actor: group.start("directory", |_| actor),
            store,
            tasks,
            changed,
            locks: KeyedLocks::new(),
        }
    }

    /// Signals when a session starts or stops running, or is deleted.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub async fn audience(&self, session_id: &SessionId) -> Result<Audience, StoreError> {
        let root = self.root_of(session_id).await?;
        let context = self.tasks.context_of(&root).await?;
        let (owner, agent) = context.map(|context| (context.owner, context.agent)).unzip();
        Ok(Audience { owner, agent, hidden_from: self.store.hidden_from(&root).await? })
    }

    /// That of the session, or of the one whose subagent it is.
    pub async fn context_of(
        &self,
        session_id: &SessionId,
    ) -> Result<Option<context::Context>, StoreError> {
        self.tasks.context_of(&self.root_of(session_id).await?).await
    }

    pub async fn owner_of(&self, session_id: &SessionId) -> Result<Option<CallerId>, StoreError> {
        Ok(self.context_of(session_id).await?.map(|context| context.owner))
    }

    pub async fn visibility(&self, caller: &Caller) -> Result<Visibility, StoreError> {
        let own = match caller.has(Role::Admin) {
            true => None,
            false => Some(
                self.tasks
                    .sessions_of(&caller.id, caller.agents.as_deref())
                    .await?
                    .into_iter()
                    .collect(),
            ),
        };
        Ok(Visibility {
            own,
            hidden: self.store.hidden_sessions(&caller.id).await?.into_iter().collect(),
        })
    }

    /// dsh pastes a session that a prompt names into the conversation, with no tool call and no approval.
    pub async fn may_refer(&self, caller: &Caller, text: &str) -> Result<bool, StoreError> {
        for session_id in session_references(text).into_iter().collect::<HashSet<_>>() {
            if !self.audience(&session_id).await?.includes(caller) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The session itself, unless it is a subagent.
    pub async fn root_of(&self, session_id: &SessionId) -> Result<SessionId, StoreError> {
        // Memory first: a parent leaves it only once it is on disk.
        let unsaved = ask(&self.actor, Command::UnsavedParents).await?;
        let mut root = self.store.root_of(session_id).await?;
        // The limit ends a loop of parents.
        for _ in 0..unsaved.len() {
            let Some(parent) = unsaved.get(&root) else { break };
            root = self.store.root_of(parent).await?;
        }
        Ok(root)
    }

    /// The session's subagents at every depth.
    pub async fn descendants(&self, session_id: &SessionId) -> Result<Vec<Subagent>, StoreError> {
        let unsaved = ask(&self.actor, Command::UnsavedParents).await?;
        let mut found = self.store.descendants(session_id).await?;
        loop {
            let has = |id: &SessionId| found.iter().any(|known| known.id == *id);
            let missing = unsaved
                .iter()
                .find(|(id, parent)| (*parent == session_id || has(parent)) && !has(id));
            let Some((id, parent_id)) = missing else { return Ok(found) };
            let mut below = self.store.descendants(id).await?;
            below.retain(|child| !has(&child.id));
            found.push(Subagent { id: id.clone(), parent_id: parent_id.clone() });
            found.extend(below);
        }
    }

    /// Takes the parent of each subagent among sessions that dsh has described. They count at once, and are
    /// saved later, so that no approval waits for a write.
    pub fn learn_parents<'a>(&self, sessions: impl IntoIterator<Item = &'a Summary>) {
        let parent_of = |session: &Summary| {
            Some((session.session_id.clone(), session.delegating_session()?.clone()))
        };
        let parents: Parents = sessions.into_iter().filter_map(parent_of).collect();
        if !parents.is_empty() {
            self.actor.do_send(Command::LearnParents(parents));
        }
    }

    pub fn learn_parent(&self, subagent: &SessionId, parent: &SessionId) {
        self.actor.do_send(Command::LearnParents([(subagent.clone(), parent.clone())].into()));
    }

    pub async fn mark_as_gateways(&self, session_id: &SessionId) -> Result<(), StoreError> {
        self.store.mark_as_gateways(session_id).await
    }

    /// Whether a browser made the session.
    pub async fn is_gateways(&self, session_id: &SessionId) -> Result<bool, StoreError> {
        self.store.is_gateways(session_id).await
    }

    /// Hides each session from each of the callers, and has the mirror soft-delete its rows.
    pub async fn delete(
        &self,
        sessions: &[SessionId],
        callers: &[CallerId],
    ) -> Result<(), StoreError> {
        self.store.delete(sessions, callers).await?;
        self.changed.send_replace(());
        Ok(())
    }

    pub async fn is_deleted(&self, session_id: &SessionId) -> Result<bool, StoreError> {
        self.store.is_deleted(session_id).await
    }

    /// The answer is as of this call, however late it is awaited.
    pub fn activity(
        &self,
        session_id: &SessionId,
    ) -> impl Future<Output = Result<Activity, Stopped>> + use<> {
        let session_id = session_id.clone();
        ask(&self.actor, move |reply| Command::Activity(session_id, reply))
    }

    pub async fn running(&self) -> Result<HashSet<SessionId>, Stopped> {
        ask(&self.actor, Command::Running).await
    }

    /// How many turns that the caller began through the gateway are running.
    pub async fn turns_of(&self, caller: &CallerId) -> Result<usize, Stopped> {
        ask(&self.actor, |reply| Command::CountTurns(caller.clone(), reply)).await
    }

    pub fn set_running(&self, worker: WorkerId, session_id: &SessionId, is_running: bool) {
        self.actor.do_send(Command::SetRunning(worker, session_id.clone(), is_running));
    }

    /// Takes over one dsh's list of running sessions, except for those of which there is `newer` news.
    pub fn replace_running(
        &self,
        worker: WorkerId,
        listed: HashSet<SessionId>,
        newer: HashSet<SessionId>,
    ) {
        self.actor.do_send(Command::ReplaceRunning { worker, listed, newer });
    }

    pub fn begin_turn(&self, session_id: &SessionId, caller: &CallerId) {
        self.actor.do_send(Command::BeginTurn(session_id.clone(), caller.clone()));
    }

    /// For a turn that dsh has refused.
    pub fn withdraw_turn(&self, session_id: &SessionId) {
        self.actor.do_send(Command::WithdrawTurn(session_id.clone()));
    }
}

/// For retention.
impl Directory {
    pub async fn hold(&self, session_id: &SessionId) -> Shared {
        self.locks.share(session_id).await
    }

    pub async fn lock(&self, session_id: &SessionId) -> Exclusive {
        self.locks.acquire(session_id).await
    }

    pub fn try_lock(&self, session_id: &SessionId) -> Option<Exclusive> {
        self.locks.try_acquire(session_id)
    }

    pub async fn note_removal(
        &self,
        contexts: &[&context::Context],
        sessions: &[SessionId],
    ) -> Result<(), StoreError> {
        self.store.note_removal(contexts, sessions).await
    }

    pub async fn removed_at(
        &self,
        namespace: &Namespace,
        id: &ContextId,
    ) -> Result<Option<Timestamp>, StoreError> {
        self.store.removed_at(namespace, id).await
    }

    /// Its id is not given out again, since the mirror still has its rows.
    pub async fn was_removed(&self, session_id: &SessionId) -> Result<bool, StoreError> {
        Ok(self.session_removed_at(session_id).await?.is_some())
    }

    pub async fn session_removed_at(
        &self,
        id: &SessionId,
    ) -> Result<Option<Timestamp>, StoreError> {
        self.store.session_removed_at(id).await
    }
}

/// Each subagent's parent.
type Parents = HashMap<SessionId, SessionId>;

struct DirectoryActor {
    running: HashMap<SessionId, WorkerId>,
    /// The sessions with a turn that a browser began: by whom, and when.
    turns: HashMap<SessionId, (CallerId, Instant)>,
    changed: watch::Sender<()>,
    /// One write is under way whenever there are any.
    unsaved_parents: Arc<Parents>,
    store: SessionStore,
}

impl Actor for DirectoryActor {
    type Context = Context<Self>;
}

impl DirectoryActor {
    fn save_parents(&mut self, ctx: &mut Context<Self>) {
        let (store, parents) = (self.store.clone(), self.unsaved_parents.clone());
        let saving = async move {
            let save = || store.add_subagents(&parents);
            // The policy has no last attempt, so this ends only with success.
            let _ = save
                .retry(retry::POLICY)
                .notify(|error, wait| warn!(retry_in = ?wait, "{error}"))
                .await;
            parents
        };
        ctx.spawn(saving.into_actor(self).map(|saved, directory, ctx| {
            let rest = directory.unsaved_parents.iter().filter(|(id, _)| !saved.contains_key(*id));
            directory.unsaved_parents =
                Arc::new(rest.map(|(id, parent)| (id.clone(), parent.clone())).collect());
            if !directory.unsaved_parents.is_empty() {
                directory.save_parents(ctx);
            }
        }));
    }
}

#[derive(Message)]
#[rtype("()")]
enum Command {
    Activity(SessionId, oneshot::Sender<Activity>),
    Running(oneshot::Sender<HashSet<SessionId>>),
    CountTurns(CallerId, oneshot::Sender<usize>),
    SetRunning(WorkerId, SessionId, bool),
    ReplaceRunning { worker: WorkerId, listed: HashSet<SessionId>, newer: HashSet<SessionId> },
    BeginTurn(SessionId, CallerId),
    WithdrawTurn(SessionId),
    LearnParents(Parents),
    UnsavedParents(oneshot::Sender<Arc<Parents>>),
}

impl Handler<Command> for DirectoryActor {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        let Self { running, turns, changed, unsaved_parents, .. } = self;
        match command {
            Command::Activity(id, reply) => {
                let _ = reply.send(Activity {
                    is_running: running.contains_key(&id),
                    has_browser_turn: turns.contains_key(&id),
                });
            }
            Command::Running(reply) => drop(reply.send(running.keys().cloned().collect())),
            Command::CountTurns(caller, reply) => {
                turns.retain(|id, (_, began)| {
                    running.contains_key(id) || began.elapsed() < TURN_START
                });
                let _ = reply.send(turns.values().filter(|(by, _)| *by == caller).count());
            }
            Command::SetRunning(worker, id, is_running) => {
                if is_running {
                    running.insert(id, worker);
                // A superseded worker also reports on a session that has gone on at another.
                } else if running.get(&id).is_none_or(|at| *at == worker) {
                    running.remove(&id);
                    turns.remove(&id);
                }
                changed.send_replace(());
            }
            Command::ReplaceRunning { worker, listed, newer } => {
                running.retain(|id, of| *of != worker || newer.contains(id));
                running.extend(listed.difference(&newer).map(|id| (id.clone(), worker)));
                changed.send_replace(());
            }
            Command::BeginTurn(id, caller) => drop(turns.insert(id, (caller, Instant::now()))),
            Command::WithdrawTurn(id) if running.contains_key(&id) => {}
            Command::WithdrawTurn(id) => drop(turns.remove(&id)),
            Command::UnsavedParents(reply) => drop(reply.send(unsaved_parents.clone())),
            Command::LearnParents(parents) => {
                let is_saving = !unsaved_parents.is_empty();
                Arc::make_mut(unsaved_parents).extend(parents);
                if !is_saving {
                    self.save_parents(ctx);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Stores, subagent, until};

    async fn learn_and_save(directory: &Directory, sessions: &[Summary]) {
        directory.learn_parents(sessions);
        let unsaved = || ask(&directory.actor, Command::UnsavedParents);
        until("they are saved", async || unsaved().await.unwrap().is_empty()).await;
    }

    #[actix::test]
    async fn parents_are_on_disk_so_a_directory_that_was_never_told_knows_them() {
        let stores = Stores::open().await;
        let context = stores.own_session("ann", "root").await;
        let family = [subagent("child", &context.session_id), subagent("grandchild", "child")];
        learn_and_save(&stores.directory, &family).await;

        let restarted =
            Directory::start(&stores.group, SessionStore(stores.db.clone()), stores.tasks.clone());
        assert_eq!(
            restarted.audience(&"grandchild".into()).await.unwrap().owner,
            Some(context.owner)
        );
        assert_eq!(restarted.descendants(&context.session_id).await.unwrap().len(), 2);
        assert_eq!(restarted.root_of(&"stranger".into()).await.unwrap(), "stranger");
    }

    #[actix::test]
    async fn parents_count_while_they_wait_for_a_write() {
        let stores = Stores::open().await;
        let directory = &stores.directory;
        learn_and_save(directory, &[subagent("b", "a"), subagent("d", "c")]).await;
        let _writer = stores.db.hold_writer().await;
        directory.learn_parents(&[subagent("c", "b"), subagent("e", "d"), subagent("y", "x")]);

        assert_eq!(directory.root_of(&"e".into()).await.unwrap(), "a");
        let found = directory.descendants(&"a".into()).await.unwrap();
        assert_eq!(
            found.iter().map(|child| child.id.as_str()).collect::<Vec<_>>(),
            ["b", "c", "d", "e"]
        );
    }

    #[actix::test]
    async fn a_loop_of_parents_hangs_nothing() {
        let stores = Stores::open().await;
        let (directory, pair) = (&stores.directory, [subagent("a", "b"), subagent("b", "a")]);
        let check = async || {
            assert_eq!(directory.audience(&"a".into()).await.unwrap().owner, None);
            assert_eq!(directory.descendants(&"a".into()).await.unwrap().len(), 2);
        };
        let writer = stores.db.hold_writer().await;
        directory.learn_parents(&pair);
        check().await;
        drop(writer);
        learn_and_save(directory, &pair).await;
        check().await;
    }

    #[actix::test]
    async fn a_list_undoes_neither_newer_news_nor_another_workers() {
        let stores = Stores::open().await;
        let ids = |ids: &[&str]| ids.iter().map(|id| SessionId::from(*id)).collect::<HashSet<_>>();
        ids(&["stale", "just started"])
            .iter()
            .for_each(|id| stores.directory.set_running(WorkerId(1), id, true));
        stores.directory.set_running(WorkerId(2), &"others".into(), true);
        stores.directory.replace_running(
            WorkerId(1),
            ids(&["listed", "just ended"]),
            ids(&["just started", "just ended"]),
        );
        assert_eq!(
            stores.directory.running().await.unwrap(),
            ids(&["listed", "just started", "others"])
        );
    }
}
