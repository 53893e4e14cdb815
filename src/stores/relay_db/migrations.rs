//! The files of `migrations/relay`. sqlx's macro would find them, but builds sqlx, SQLite and the TLS library twice.

use sqlx::SqlStr;
use sqlx::migrate::{Migration, MigrationType, Migrator};

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../../migrations/relay/", $name, ".sql")))),*]
    };
}

const FILES: &[(&str, &str)] = files![
    "0001_tasks",
    "0002_journal",
    "0003_traces",
    "0004_remote",
    "0005_push",
    "0006_gateway",
    "0007_console",
    "0008_subagents",
    "0009_agents",
    "0010_session_summaries",
    "0011_uploads",
    "0012_usage_and_audit",
    "0013_files",
    "0014_retention",
    "0015_chats",
    "0016_span_attempts",
    "0017_task_writes",
    "0018_shared_texts",
];

pub fn migrator() -> Migrator {
    let migration = |(&(name, sql), version): (&(&str, &'static str), _)| {
        let description = name.split('_').skip(1).collect::<Vec<_>>().join(" ").into();
        Migration::new(version, description, MigrationType::Simple, SqlStr::from_static(sql), false)
    };
    Migrator::with_migrations(FILES.iter().zip(1..).map(migration).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[actix::test]
    async fn the_list_is_what_sqlx_finds_in_the_folder() {
        let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("migrations/relay");
        let [listed, found] = [migrator(), Migrator::new(folder).await.unwrap()].map(|all| {
            Vec::from_iter(
                all.iter()
                    .map(|it| (it.version, it.description.clone(), it.checksum.clone(), it.no_tx)),
            )
        });
        assert_eq!(listed, found);
    }
}
