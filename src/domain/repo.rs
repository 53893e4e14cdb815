//! The repository that a context starts from. The JSON of these types is a stored format.

use serde::{Deserialize, Serialize};
use url::Url;

use crate::a2a::{RepoOption, StoredFile};
use crate::domain::agent::{AgentProfile, Workspaces};
use crate::text::excerpt;

/// The id and name of the artifact with all changes since the checkout.
pub const DIFF_ID: &str = "diff";
/// The key of a task's metadata that has its [`Checkout`].
pub const REPO_KEY: &str = "repo";
const MAX_REF_BYTES: usize = 255;
const MAX_URL_BYTES: usize = 2000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// Of one of `[[repos]]`.
    Name(String),
    Url(Url),
    Bundle(StoredFile),
    /// The bundle that was uploaded to the context.
    Upload,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RepoRequest {
    pub source: Source,
    /// `None` for the default branch.
    pub reference: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum BadRepo {
    #[error("must have one of name, url and bundle")]
    NotOne,
    #[error("cannot be used, since all of this agent's contexts share one workspace")]
    SharedWorkspace,
    #[error("names no repository of this agent, which has {}", if .0.is_empty() { "none".into() } else { .0.join(", ") })]
    UnknownName(Vec<String>),
    #[error("must be an https URL of at most {MAX_URL_BYTES} bytes, with no query or fragment")]
    Url,
    #[error(
        "must have no user or token in its URL; an admin can add a private repository to [[repos]]"
    )]
    Credentials,
    #[error("has a ref that is not the name of a branch, a tag or a commit")]
    Reference,
}

impl RepoRequest {
    /// `bundle` is the one that has come with the message.
    pub fn new(
        option: RepoOption,
        bundle: Option<Source>,
        agent: &AgentProfile,
    ) -> Result<Self, BadRepo> {
        if let Workspaces::Shared(_) = agent.workspaces {
            return Err(BadRepo::SharedWorkspace);
        }
        let source = match (option.name.trim(), option.url.trim(), bundle) {
            ("", "", Some(bundle)) => bundle,
            ("", "", None) => Source::Name(agent.default_repo.clone().ok_or(BadRepo::NotOne)?),
            (name, "", None) if agent.repos.iter().any(|it| it == name) => {
                Source::Name(name.into())
            }
            (_, "", None) => return Err(BadRepo::UnknownName(agent.repos.clone())),
            ("", url, None) => Source::Url(callers_url(url)?),
            _ => return Err(BadRepo::NotOne),
        };
        let reference = match option.reference.trim() {
            "" | "HEAD" => None,
            name if is_ref_name(name) => Some(name.to_owned()),
            _ => return Err(BadRepo::Reference),
        };
        Ok(Self { source, reference })
    }

    pub fn file(&self) -> Option<&StoredFile> {
        if let Source::Bundle(file) = &self.source { Some(file) } else { None }
    }
}

impl std::fmt::Display for RepoRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match &self.source {
            Source::Name(name) => name,
            Source::Url(url) => url.as_str(),
            Source::Bundle(_) | Source::Upload => "the bundle",
        })?;
        self.reference.iter().try_for_each(|reference| write!(f, " at {reference}"))
    }
}

fn callers_url(text: &str) -> Result<Url, BadRepo> {
    let url = Url::parse(text).map_err(|_| BadRepo::Url)?;
    let is_plain = url.query().is_none() && url.fragment().is_none() && text.len() <= MAX_URL_BYTES;
    match (url.scheme() == "https" && is_plain, url.username(), url.password()) {
        (true, "", None) => Ok(url),
        (true, ..) => Err(BadRepo::Credentials),
        _ => Err(BadRepo::Url),
    }
}

/// Whether git takes it for nothing but a name: not for an option, a refspec, a pattern or an expression.
pub fn is_ref_name(name: &str) -> bool {
    let is_special = |c: char| c.is_control() || " ~^:?*[\\".contains(c);
    (1..=MAX_REF_BYTES).contains(&name.len())
        && !name.starts_with(['-', '+'])
        && !name.contains(is_special)
        && !name.contains("..")
        && !name.contains("@{")
}

/// A whole one, of SHA-1 or of SHA-256.
pub fn is_commit_id(text: &str) -> bool {
    [40, 64].contains(&text.len()) && hex::decode(text).is_ok()
}

/// What a context has checked out, as its tasks' metadata shows it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Checkout {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<Url>,
    #[serde(rename = "ref", skip_serializing_if = "Option::is_none")]
    pub reference: Option<String>,
    pub commit: String,
    /// How many are not checked out.
    pub submodules: usize,
    /// How many are only pointers.
    pub lfs_files: usize,
}

impl Checkout {
    pub fn of(RepoRequest { source, reference }: &RepoRequest, commit: String) -> Self {
        let (name, url) = match source.clone() {
            Source::Name(name) => (Some(name), None),
            Source::Url(url) => (None, Some(url)),
            Source::Bundle(_) | Source::Upload => (None, None),
        };
        Self { name, url, reference: reference.clone(), commit, ..Self::default() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DiffSummary {
    pub base_commit: String,
    pub files_changed: u64,
    pub insertions: u64,
    pub deletions: u64,
}

impl std::fmt::Display for DiffSummary {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { files_changed: files, insertions, deletions, .. } = self;
        match files {
            0 => f.write_str("Nothing has changed"),
            1 => write!(f, "1 file changed, +{insertions} -{deletions}"),
            _ => write!(f, "{files} files changed, +{insertions} -{deletions}"),
        }
    }
}

/// A sentence for each list of paths that is not empty.
pub fn name_each(lists: &[(&str, &Vec<Vec<u8>>)]) -> Vec<String> {
    let lists = lists.iter().filter(|(_, paths)| !paths.is_empty());
    lists.map(|(what, paths)| format!("{what}: {}", name_some(paths))).collect()
}

/// The first few, and how many more there are.
fn name_some(paths: &[impl AsRef<[u8]>]) -> String {
    const NAMED: usize = 5;
    let name = |path: &[u8]| excerpt(&String::from_utf8_lossy(path), 200).into_owned();
    let named = Vec::from_iter(paths.iter().take(NAMED).map(|it| name(it.as_ref()))).join(", ");
    match paths.len().saturating_sub(NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ref_is_only_ever_a_name() {
        for name in ["main", "v1.2+3", "fix/größe", "refs/pull/7/head", "0a1b2c3", "a@b", "a-b"] {
            assert!(is_ref_name(name), "{name}");
        }
        for name in
            ["--upload-pack=x", "-b", "+a", "a:b", "a*", "a~1", "a^", "a..b", "@{1}", "a\nb", ""]
        {
            assert!(!is_ref_name(name), "{name}");
        }
    }

    #[test]
    fn a_callers_url_is_plain_https() {
        assert_eq!(
            callers_url("HTTPS://Git.Example/a b").unwrap().as_str(),
            "https://git.example/a%20b"
        );
        for url in
            ["http://a/b", "file:///a", "ext::sh -c x", "git@a:b", "/a", "https://a/b?c", "-u"]
        {
            assert!(matches!(callers_url(url), Err(BadRepo::Url)), "{url}");
        }
        for url in ["https://token@a/b", "https://:token@a/b"] {
            assert!(matches!(callers_url(url), Err(BadRepo::Credentials)), "{url}");
        }
    }
}
