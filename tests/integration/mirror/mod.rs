//! The mirror on each database, and its ways to connect.

mod suite;

use crate::support::*;
use suite::{suite, suite_on};

#[tokio::test]
async fn on_sqlite() {
    let folder = scratch();
    suite(&format!("sqlite:{}", folder.path().join("own.db").display())).await;
}

macro_rules! on_server {
    ($name:ident, $variable:literal, $why:literal) => {
        #[tokio::test]
        #[ignore = $why]
        async fn $name() {
            suite(&std::env::var($variable).expect($variable)).await;
        }
    };
}

on_server!(on_postgres, "RELAY_TEST_POSTGRES_URL", "needs PostgreSQL; scripts/test-all runs it");
on_server!(on_mariadb, "RELAY_TEST_MARIADB_URL", "needs MariaDB; scripts/test-all runs it");
on_server!(on_mysql, "RELAY_TEST_MYSQL_URL", "needs a MySQL of yours; see docs/testing.md");
on_server!(
    on_sql_server,
    "RELAY_TEST_SQLSERVER_URL",
    "needs a SQL Server of yours; see docs/testing.md"
);

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer; scripts/test-all runs it"]
async fn through_pgbouncer_with_and_without_a_schema() {
    let postgres = Postgres::start();
    let (_pooler, url) = postgres.pgbouncer().await;
    let [plain, mut in_schema] =
        [Database::connect(&postgres.url()).await, Database::connect(&postgres.url()).await];
    in_schema.run(r#"CREATE SCHEMA "Chat ""log"; SET search_path TO "Chat ""log""#).await;
    // Together, so that each gets server connections that the other has used.
    let with_schema = format!("{url}?schema=Chat%20%22log");
    tokio::join!(suite_on(plain, &url), suite_on(in_schema, &with_schema));
}

#[test]
#[ignore = "needs PostgreSQL and MariaDB; scripts/test-all runs it"]
fn a_url_that_asks_for_tls_gets_no_plain_connection_and_no_option_is_quoted() {
    for variable in ["RELAY_TEST_POSTGRES_URL", "RELAY_TEST_MARIADB_URL"] {
        let url = std::env::var(variable).expect(variable);
        let with = |query| Setup::without_dsh().set("mirror.url", &format!("{url}?{query}"));
        for query in ["sslaccept=strict", "ssl=true"] {
            let (code, output) = with(query).run(&["doctor"]);
            assert!(code == 1 && output.contains("TLS"), "{output}");
        }
        let setup = with("sslpassword=hunter2&connection_limit=1").set("mirror.enabled", "false");
        let (_, report) = with("sslpassword=hunter2&connection_limit=1").run(&["doctor"]);
        for output in [report, setup.start().log()] {
            assert_eq!(output.matches("is ignored").count(), 1, "{output}");
            assert!(output.contains("sslpassword") && !output.contains("hunter2"), "{output}");
        }
    }
}
