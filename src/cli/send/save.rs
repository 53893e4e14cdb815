//! Saves the files that the agent presents, and the diff.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use reqwest::Method;

use super::SendError;
use crate::a2a::{Artifact, Content, FileContent};
use crate::cli::remote::Remote;
use crate::text::file_name;

/// Returns where the artifact was saved, or `None` if it is no file.
pub async fn artifact(
    remote: &Remote,
    artifact: &Artifact,
    folder: &Path,
) -> Result<Option<PathBuf>, SendError> {
    let create = |name: &str| create_new(folder, &file_name(name)).map_err(SendError::file(folder));
    write(remote, artifact, create).await
}

/// The file is left empty if that fails, since a patch that is cut short may still apply.
pub async fn replacing(remote: &Remote, artifact: &Artifact, path: &Path) -> Result<(), SendError> {
    struct EmptyUnlessDone<'a>(Option<&'a Path>);
    impl Drop for EmptyUnlessDone<'_> {
        fn drop(&mut self) {
            self.0.map(File::create);
        }
    }
    let mut guard = EmptyUnlessDone(Some(path));
    let create =
        |_: &str| Ok((path.to_owned(), File::create(path).map_err(SendError::file(path))?));
    write(remote, artifact, create).await?;
    guard.0 = None;
    Ok(())
}

async fn write(
    remote: &Remote,
    artifact: &Artifact,
    create: impl FnOnce(&str) -> Result<(PathBuf, File), SendError>,
) -> Result<Option<PathBuf>, SendError> {
    let Some(part) = artifact.parts.first() else { return Ok(None) };
    match &part.content {
        Content::Raw(FileContent::Inline(data)) => {
            let (path, mut file) = create(&part.filename)?;
            file.write_all(&data.0).map_err(SendError::file(&path))?;
            Ok(Some(path))
        }
        // The token goes only to the relay that we were pointed at, whatever host the URL names.
        Content::Url(url) if let Some((_, rest)) = url.rsplit_once("/files/") => {
            let request =
                remote.request(Method::GET, &format!("{}/files/{rest}", remote.a2a_path()));
            let mut response = remote.send(request).await?;
            let (path, mut file) = create(&part.filename)?;
            while let Some(chunk) =
                response.chunk().await.map_err(|error| remote.unreachable(&error))?
            {
                file.write_all(&chunk).map_err(SendError::file(&path))?;
            }
            Ok(Some(path))
        }
        _ => Ok(None),
    }
}

/// Never overwrites: a taken name gets a number in front of its extension.
fn create_new(folder: &Path, name: &str) -> io::Result<(PathBuf, File)> {
    std::fs::create_dir_all(folder)?;
    let (stem, extension) =
        name.split_at(name.rfind('.').filter(|dot| *dot > 0).unwrap_or(name.len()));
    let mut path = folder.join(name);
    for number in 2.. {
        match File::create_new(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                path = folder.join(format!("{stem}-{number}{extension}"));
            }
            created => return Ok((path, created?)),
        }
    }
    Err(io::ErrorKind::AlreadyExists.into())
}
