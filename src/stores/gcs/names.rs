//! The names of objects. They are a stored format.

use std::fmt;

use crate::domain::context::{Context, Namespace};
use crate::ids::{ContextId, TaskId};
use crate::stores::remote::Scope;

const RECORD: &str = "metadata.json.gz";
const ARCHIVE: &str = "workspace.tar.gz";
/// Holds what dsh-a2a did not have. No name in it ends as a task's does.
const OWN_FOLDER: &str = "_dsh-relay";
/// GCS's limit.
const LONGEST_NAME: usize = 1024;

/// Names a context on every node, whatever its tenant or its session.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ContextKey(String);

impl ContextKey {
    pub fn of(context: &Context) -> Self {
        Self::new(&context.namespace(), &context.id)
    }

    pub fn new(namespace: &Namespace, id: &ContextId) -> Self {
        Self(hex::encode(namespace.digest(id)))
    }

    pub fn parse(text: &str) -> Option<Self> {
        hex::decode(text).is_ok_and(|hash| hash.len() == 32).then(|| Self(text.to_owned()))
    }
}

impl fmt::Display for ContextKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub struct Names {
    /// Empty, or with a slash at its end.
    root: String,
}

/// Where the tasks of one scope are.
pub struct Folder(String);

impl Names {
    pub fn new(prefix: &str) -> Self {
        Self { root: if prefix.is_empty() { String::new() } else { format!("{prefix}/") } }
    }

    pub fn folder(&self, scope: &Scope) -> Folder {
        Folder(format!("{}{scope}/", self.root))
    }

    /// Every folder that is read for the scope. A task in an earlier one wins.
    pub fn folders(&self, scope: &Scope) -> Vec<Folder> {
        let unscoped = scope.includes_unscoped().then(|| Folder(self.root.clone()));
        std::iter::once(self.folder(scope)).chain(unscoped).collect()
    }

    pub fn pointer(&self, context: &ContextKey) -> String {
        format!("{}{OWN_FOLDER}/contexts/{context}.json", self.root)
    }

    pub fn marker(&self, relay_id: &str) -> String {
        format!("{}{OWN_FOLDER}/relays/{relay_id}.json", self.root)
    }

    pub fn probe(&self) -> String {
        format!("{}{OWN_FOLDER}/doctor/{}.json", self.root, uuid::Uuid::new_v4())
    }
}

impl Folder {
    pub fn prefix(&self) -> &str {
        &self.0
    }

    /// Spares a listing the archives, and the scopes below the unscoped folder. It fixes only the
    /// depth, so that nothing in the prefix needs escaping.
    pub fn record_glob(&self) -> String {
        format!("{}{RECORD}", "*/".repeat(self.0.matches('/').count() + 1))
    }

    pub fn record(&self, task_id: &TaskId) -> Option<String> {
        self.object(task_id, RECORD)
    }

    pub fn archive(&self, task_id: &TaskId) -> Option<String> {
        self.object(task_id, ARCHIVE)
    }

    /// The task whose record has this name.
    pub fn task_id<'a>(&self, name: &'a str) -> Option<&'a str> {
        let (task_id, file) = name.strip_prefix(&self.0)?.split_once('/')?;
        (file == RECORD && is_one_segment(task_id)).then_some(task_id)
    }

    /// With a slash in an id, a caller could reach from the unscoped folder into any scope.
    fn object(&self, task_id: &TaskId, file: &str) -> Option<String> {
        let name = format!("{}{task_id}/{file}", self.0);
        (is_one_segment(task_id) && name.len() <= LONGEST_NAME).then_some(name)
    }
}

fn is_one_segment(id: &str) -> bool {
    !matches!(id, "" | "." | "..") && !id.contains(|c: char| c == '/' || c.is_control())
}
