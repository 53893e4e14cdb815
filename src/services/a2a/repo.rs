//! Finds the repository that a new task's message names or carries.

use super::endpoint::Client;
use crate::a2a::{A2aError, FileContent, RepoOption};
use crate::domain::agent::Workspaces;
use crate::domain::repo::{RepoRequest, Source};
use crate::domain::task::NewTask;
use crate::domain::task::prompt::Piece;
use crate::git::is_bundle;
use crate::net::Guard;
use crate::offload::blocking;
use crate::stores::StoreError;
use crate::stores::bundles::{Bundles, UNTIL_A_MESSAGE};
use crate::stores::files::FileStore;

const OPTION: &str = "metadata.dshAgent.repo";

#[derive(Clone)]
pub struct RepoIntake {
    pub files: FileStore,
    pub bundles: Bundles,
    pub guard: Guard,
}

impl RepoIntake {
    /// Takes a bundle out of `pieces`. At `a2a.base_path` one is an ordinary file unless the option asks for it.
    pub(super) async fn request(
        &self,
        option: Option<RepoOption>,
        pieces: &mut Vec<Piece>,
        (task, client): (&NewTask, &Client),
    ) -> Result<Option<Box<RepoRequest>>, A2aError> {
        let agent = &client.endpoint.agent;
        let may_be_bundle = match &option {
            Some(option) => option.bundle || (option.name.is_empty() && option.url.is_empty()),
            None => {
                let has_own_folder = matches!(agent.workspaces, Workspaces::PerSession(_));
                // As after a checkout that has failed.
                let is_empty =
                    || !task.context.workspace.read_dir().is_ok_and(|mut it| it.next().is_some());
                let has_files = pieces.iter().any(|piece| piece.file().is_some());
                !client.endpoint.is_base && has_own_folder && has_files && is_empty()
            }
        };
        let mut bundle = if may_be_bundle { self.take_bundle(pieces).await? } else { None };
        if bundle.is_none() && option.as_ref().is_some_and(|it| it.bundle) {
            bundle = Some(self.upload(task).await?);
        }
        if option.is_none() && bundle.is_none() {
            return Ok(None);
        }
        let request = RepoRequest::new(option.unwrap_or_default(), bundle, agent);
        let request = request.map_err(|problem| A2aError::params(OPTION, problem.to_string()))?;
        if let Source::Url(url) = &request.source {
            let refused = |error| A2aError::params(OPTION, format!("cannot be fetched: {error}"));
            self.guard.check(url).map_err(refused)?;
        }
        Ok(Some(Box::new(request)))
    }

    async fn take_bundle(&self, pieces: &mut Vec<Piece>) -> Result<Option<Source>, A2aError> {
        let mut found = Vec::new();
        for (index, piece) in pieces.iter().enumerate() {
            if let Piece::File { data: FileContent::Stored(file), .. } = piece {
                let path = self.files.path(&file.sha256);
                let is_one = blocking(move || is_bundle(&path)).await.map_err(StoreError::from)?;
                found.extend(is_one.then(|| (index, Source::Bundle(file.clone()))));
            }
        }
        let Some((index, bundle)) = found.pop() else { return Ok(None) };
        pieces.remove(index);
        let problem = match (found.is_empty(), pieces.is_empty()) {
            (false, _) => "have several git bundles, and a context starts from one",
            (_, true) => "have a git bundle, and nothing for the agent to do",
            _ => return Ok(Some(bundle)),
        };
        Err(A2aError::params("message.parts", problem))
    }

    async fn upload(&self, task: &NewTask) -> Result<Source, A2aError> {
        let (bundles, context) = (self.bundles.clone(), task.context.clone());
        let kept =
            blocking(move || bundles.keep(&context.namespace(), &context.id, UNTIL_A_MESSAGE))
                .await;
        let problem =
            "asks for a bundle, but no part is a git bundle, and none was uploaded to this context";
        kept.map_err(StoreError::from)?
            .then_some(Source::Upload)
            .ok_or_else(|| A2aError::params(OPTION, problem))
    }
}
