use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::Command;
use std::time::{Duration, SystemTime};

use tar::EntryType::{self, Directory, Fifo, GNULongName, Link, Regular, Symlink};
use tempfile::tempdir;

use super::*;
use crate::stores::workspace::Workspace;

const LIMITS: Limits = Limits { bytes: 4 << 20, entries: 100 };

fn packed(workspace: &Path, patterns: &[&str], limits: Limits) -> Result<Vec<u8>, ArchiveError> {
    let patterns: Vec<_> = patterns.iter().map(ToString::to_string).collect();
    let mut archive = Vec::new();
    pack(
        &Workspace::at(workspace),
        None,
        &Excludes::new(&patterns).unwrap(),
        limits,
        &mut archive,
    )?;
    Ok(archive)
}

#[test]
fn a_history_is_read_back_and_is_no_file_of_the_workspace() {
    let (workspace, restored) = (tempdir().unwrap(), tempdir().unwrap());
    fs::write(workspace.path().join(".dsh-relay-history.jsonl"), "the agent's").unwrap();
    let mut read = Vec::new();
    assert!(!read_history(&*packed(workspace.path(), &[], LIMITS).unwrap(), &mut read).unwrap());

    let (mut history, mut archive) = (tempfile::tempfile().unwrap(), Vec::new());
    let text = vec![b'x'; LIMITS.bytes as usize + 1];
    history.write_all(&text).unwrap();
    pack(
        &Workspace::at(workspace.path()),
        Some(history),
        &Excludes::new(&[]).unwrap(),
        LIMITS,
        &mut archive,
    )
    .unwrap();
    assert!(read_history(&*archive, &mut read).unwrap() && read == text);
    assert!(read_history(&archive[..archive.len() / 2], &mut Vec::new()).is_err());
    unpack(&*archive, restored.path(), LIMITS).unwrap();
    assert_eq!(describe(restored.path()), describe(workspace.path()));
}

fn names(archive: &[u8]) -> Vec<String> {
    let mut tar = tar::Archive::new(flate2::read::GzDecoder::new(archive));
    let name = |entry: tar::Entry<_>| String::from_utf8_lossy(&entry.path_bytes()).into_owned();
    let mut names: Vec<_> = tar.entries().unwrap().map(|entry| name(entry.unwrap())).collect();
    names.sort();
    names
}

fn describe(root: &Path) -> Vec<String> {
    let entries = walkdir::WalkDir::new(root).sort_by_file_name().into_iter().map(Result::unwrap);
    let describe = |entry: walkdir::DirEntry| {
        let (path, metadata) = (entry.path(), entry.path().symlink_metadata().unwrap());
        let content = metadata.is_file().then(|| fs::read(path).unwrap());
        let (name, target) = (path.strip_prefix(root).unwrap(), fs::read_link(path).ok());
        format!("{name:?} {:o} {} {target:?} {content:?}", metadata.mode(), metadata.mtime())
    };
    entries.map(describe).collect()
}

/// Each entry is a kind, a name, and a link's target or else the content.
fn forged(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
    for &(kind, name, text) in entries {
        let (target, content) =
            if matches!(kind, Link | Symlink) { (text, "") } else { ("", text) };
        let mut header = tar::Header::new_gnu();
        (&mut header.as_old_mut().name[..]).write_all(name.as_bytes()).unwrap();
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o6777);
        header.set_size(content.len() as u64);
        header.set_cksum();
        tar.append(&header, content.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap().finish().unwrap()
}

#[test]
fn a_workspace_comes_back_the_same_and_the_systems_tar_agrees() {
    let (source, ours, theirs) = (tempdir().unwrap(), tempdir().unwrap(), tempdir().unwrap());
    let (root, long) = (source.path(), "é".repeat(120));
    fs::create_dir_all(root.join(&long).join("empty")).unwrap();
    fs::write(root.join(&long).join(&long), [0, 255, 13, 10]).unwrap();
    fs::write(root.join(OsStr::from_bytes(b"\xff \n\\-")), "").unwrap();
    fs::write(root.join("x".repeat(98)), "fills the name field").unwrap();
    fs::write(root.join("run"), "#!/bin/sh").unwrap();
    fs::set_permissions(root.join("run"), Permissions::from_mode(0o750)).unwrap();
    symlink("..", root.join("up")).unwrap();
    symlink("./a//b/.", root.join("untidy")).unwrap();
    symlink(format!("/{long}"), root.join("far")).unwrap();
    for old in ["run", &long] {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000);
        File::open(root.join(old)).unwrap().set_modified(time).unwrap();
    }

    let archive = packed(root, &[], LIMITS).unwrap();
    assert!(names(&archive).iter().all(|name| name.starts_with("./")));
    unpack(&archive[..], ours.path(), LIMITS).unwrap();
    assert_eq!(describe(ours.path()), describe(root));

    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, archive).unwrap();
    let tar = Command::new("tar").arg("-xpzf").arg(file.path()).current_dir(&theirs).status();
    assert!(tar.unwrap().success());
    assert_eq!(describe(theirs.path()), describe(root));
}

#[test]
fn excludes_pipes_and_sockets_are_left_out() {
    let workspace = tempdir().unwrap();
    let files = "a.log src/b.log src/deps/x build/cache/x src/build/cache top src/top docs/a.md docs/x/b.md";
    for path in files.split(' ').map(|path| workspace.path().join(path)) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "").unwrap();
    }
    assert!(Command::new("mkfifo").arg(workspace.path().join("pipe")).status().unwrap().success());
    std::os::unix::net::UnixListener::bind(workspace.path().join("socket")).unwrap();
    let patterns = ["*.log", "deps/", "build/cache", "/top", "docs/*.md", "*.tmp*"];
    assert_eq!(
        names(&packed(workspace.path(), &patterns, LIMITS).unwrap()).join(" "),
        "./ ./build/ ./docs/ ./docs/x/ ./docs/x/b.md ./src/ ./src/build/ ./src/build/cache ./src/top"
    );
}

#[test]
fn both_directions_have_the_same_limits() {
    let workspace = tempdir().unwrap();
    fs::write(workspace.path().join("a"), [0; 600]).unwrap();
    fs::write(workspace.path().join("b"), [0; 400]).unwrap();
    let archive = packed(workspace.path(), &[], LIMITS).unwrap();
    for (bytes, entries, fits) in [(1000, 3, true), (999, 3, false), (1000, 2, false)] {
        let limits = Limits { bytes, entries };
        assert_eq!(packed(workspace.path(), &[], limits).is_ok(), fits);
        assert_eq!(unpack(&archive[..], tempdir().unwrap().path(), limits).is_ok(), fits);
    }
}

#[test]
fn a_workspace_that_is_a_link_is_not_followed() {
    let folder = tempdir().unwrap();
    symlink(".", folder.path().join("workspace")).unwrap();
    assert!(packed(&folder.path().join("workspace"), &[], LIMITS).is_err());
}

#[test]
fn files_that_change_meanwhile_leave_a_sound_archive() {
    for (content, expected) in [(&b"ab"[..], b"ab\0"), (b"abcd", b"abc")] {
        let mut read = Vec::new();
        pack::exactly(3, content).read_to_end(&mut read).unwrap();
        assert_eq!(read, expected);
    }
    let workspace = tempdir().unwrap();
    let folder = workspace.path().join("busy");
    let churn = std::thread::spawn(move || {
        for round in 0..300 {
            fs::create_dir(&folder).unwrap();
            for size in [100_000, round, 50_000] {
                fs::write(folder.join("file"), vec![7; size]).unwrap();
            }
            fs::remove_dir_all(&folder).unwrap();
        }
    });
    loop {
        let archive = packed(workspace.path(), &[], LIMITS).unwrap();
        unpack(&archive[..], tempdir().unwrap().path(), LIMITS).unwrap();
        if churn.is_finished() {
            return churn.join().unwrap();
        }
    }
}

#[test]
fn a_hostile_archive_changes_nothing_outside() {
    let folder = tempdir().unwrap();
    let (outside, root) = (folder.path().join("outside"), folder.path().join("root"));
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("kept"), "kept").unwrap();
    let (absolute, before) = (outside.join("kept"), describe(&outside));
    let (absolute, link) = (absolute.to_str().unwrap(), (Symlink, "link", "../outside"));
    let (long_name, deep) = ("a/".repeat(1 << 20), "a/".repeat(200) + "file");
    let refused: [&[_]; 11] = [
        &[(Regular, "../outside/kept", "changed")],
        &[(Regular, absolute, "changed")],
        &[link, (Regular, "link/kept", "changed")],
        &[link, (Regular, "link/new/file", "new")],
        &[link, (Directory, "link/", "")],
        &[(Directory, "link/", ""), link],
        &[link, (Link, "hard", "link/kept")],
        &[(Link, "hard", "../outside/kept")],
        &[(Link, "hard", absolute)],
        &[(GNULongName, "name", &long_name), (Regular, "a", "")],
        &[(GNULongName, "name", &deep), (Regular, "a", "")],
    ];
    let harmless: [&[_]; 2] = [
        &[(Symlink, "file", absolute), (Regular, "file", "changed")],
        &[(Symlink, "a", absolute), (Link, "b", "a"), (Regular, "b", "changed")],
    ];
    for (number, entries) in refused.iter().chain(&harmless).enumerate() {
        fs::create_dir(&root).unwrap();
        let unpacked = unpack(&forged(entries)[..], &root, LIMITS);
        assert_eq!(unpacked.is_err(), number < refused.len(), "{number}: {unpacked:?}");
        assert_eq!(describe(&outside), before, "{number}");
        assert_eq!(fs::metadata(absolute).unwrap().nlink(), 1, "{number}");
        fs::remove_dir_all(&root).unwrap();
    }
}

#[test]
fn setuid_bits_and_pipes_are_dropped_and_hard_links_are_kept() {
    let root = tempdir().unwrap();
    let entries =
        [(Directory, "d/", ""), (Regular, "d/f", "x"), (Fifo, "p", ""), (Link, "h", "./d/f")];
    unpack(&forged(&entries)[..], root.path(), LIMITS).unwrap();
    let mode = |name| fs::metadata(root.path().join(name)).ok().map(|found| found.mode() & 0o7777);
    assert_eq!(["d", "d/f", "h", "p"].map(mode), [Some(0o777), Some(0o777), Some(0o777), None]);
}

#[test]
fn a_cut_or_damaged_archive_is_refused() {
    let whole = forged(&[(Regular, "file", "content")]);
    let mut wrong_checksum = whole.clone();
    wrong_checksum[whole.len() - 6] ^= 1;
    for archive in [&whole[..whole.len() - 4], &whole[..30], &wrong_checksum, b"junk", b""] {
        assert!(unpack(archive, tempdir().unwrap().path(), LIMITS).is_err());
    }
}
