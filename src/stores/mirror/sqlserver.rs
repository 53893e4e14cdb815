//! SQL Server.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use async_trait::async_trait;
use percent_encoding::percent_decode_str;
use regex::Regex;
use tiberius::error::Error;
use tiberius::{AuthMethod, Client, Config, EncryptionLevel, Query};
use tokio::net::TcpStream;
use tokio_util::compat::{Compat, TokioAsyncWriteCompatExt};

use super::url_options::ignored;
use super::{Driver, MirrorError, Param, Row, Sql};

/// A bad date or number, NULL, a constraint, a duplicate, text that is too long, and a trigger's error.
const REFUSALS: [u32; 11] = [241, 242, 8115, 515, 547, 2601, 2627, 2628, 8152, 3609, 50000];

/// A server can have other defaults. With them it would count no rows, leave transactions open, and cut text.
const SESSION: &str = "SET NOCOUNT OFF; SET IMPLICIT_TRANSACTIONS OFF; SET ANSI_WARNINGS ON";

/// Those of Prisma's options that the mirror has no use for.
const UNSUPPORTED: &str = "schema connectionlimit connecttimeout logintimeout sockettimeout pooltimeout \
    isolationlevel integratedsecurity applicationname";

type Connection = Client<Compat<TcpStream>>;

impl From<Error> for MirrorError {
    fn from(error: Error) -> Self {
        match error.code() {
            Some(code) if REFUSALS.contains(&code) => Self::Refused(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}

/// From `host:port;database=d;user=u;password=p;encrypt=true`.
pub fn config(text: &str, warnings: &mut Vec<String>) -> Result<Config, String> {
    // Prisma puts braces around a value that has a semicolon.
    static SETTING: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"([^=;]+)=(?:\{([^}]*)\}|([^;]*))(?:;|$)").expect("a valid pattern")
    });
    let (address, settings) = text.split_once(';').unwrap_or((text, ""));
    let pairs = SETTING.captures_iter(settings).map(|found| {
        let decoded = || percent_decode_str(&found[3]).decode_utf8_lossy().into_owned();
        (found[1].trim().to_lowercase(), found.get(2).map_or_else(decoded, |it| it.as_str().into()))
    });
    let mut settings: BTreeMap<_, String> = pairs.collect();
    let mut take = |names: &[&str]| names.iter().find_map(|name| settings.remove(*name));
    let mut required = |names: &[&str]| take(names).ok_or_else(|| format!("needs ;{}=…", names[0]));
    let (host, port) = address.rsplit_once(':').unwrap_or((address, "1433"));

    let mut config = Config::new();
    config.host(host);
    config.port(port.parse().map_err(|_| "has a port that is not a number")?);
    config.database(required(&["database", "initial catalog"])?);
    let user = required(&["user", "username", "uid", "userid"])?;
    config.authentication(AuthMethod::sql_server(user, required(&["password", "pwd"])?));
    let mut word = |name| take(&[name]).map(|value| value.trim().to_lowercase());
    let encryption = match word("encrypt").as_deref() {
        Some("true" | "yes" | "1" | "mandatory") => EncryptionLevel::Required,
        Some("strict") => EncryptionLevel::Strict,
        Some("false" | "no" | "0" | "optional" | "danger_plaintext") => {
            EncryptionLevel::NotSupported
        }
        Some(_) => return Err("has an encrypt that is not true, false or strict".to_owned()),
        None => {
            warnings
                .push("TLS is off; add ;encrypt=true, or ;encrypt=false if that is meant".into());
            EncryptionLevel::NotSupported
        }
    };
    config.encryption(encryption);
    let trusts_any =
        matches!(word("trustservercertificate").as_deref(), Some("true" | "yes" | "1"));
    if trusts_any && encryption != EncryptionLevel::Strict {
        config.trust_cert();
    } else if let Some(path) = take(&["trustservercertificateca"]) {
        config.trust_cert_ca(path);
    }
    take(&["hostnameincertificate"]).into_iter().for_each(|it| config.hostname_in_certificate(it));
    // Any other name may be the rest of a password.
    warnings.extend(settings.keys().map(
        |name| {
            match UNSUPPORTED.split(' ').any(|it| it == name) {
                true => ignored(name),
                false => {
                    "an unknown option is ignored; put braces around a value that has a semicolon"
                        .into()
                }
            }
        },
    ));
    Ok(config)
}

pub async fn connect(config: &Config) -> Result<Connection, MirrorError> {
    let connected = match log_in(config.clone(), config.get_addr()).await {
        // Azure SQL's gateway names the machine that has the database, and after `\` maybe an instance.
        Err(Error::Routing { host, port }) => {
            let (mut routed, machine) =
                (config.clone(), host.split('\\').next().unwrap_or_default());
            routed.host(&host);
            routed.port(port);
            if machine != host {
                routed.hostname_in_certificate(machine);
            }
            log_in(routed, format!("{machine}:{port}")).await
        }
        other => other,
    };
    let mut connection =
        connected.map_err(|error| MirrorError::Failed(format!("cannot connect: {error}")))?;
    connection.script(SESSION).await.map(|()| connection)
}

async fn log_in(config: Config, address: String) -> Result<Connection, Error> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    Client::connect(config, socket.compat_write()).await
}

fn bind(sql: Sql) -> Query<'static> {
    let mut query = Query::new(sql.text);
    for param in sql.params {
        match param {
            Param::Text(text) => query.bind(text),
            Param::Integer(number) => query.bind(number),
        }
    }
    query
}

#[async_trait]
impl Driver for Connection {
    /// As a plain batch, because a transaction cannot begin or end inside a parameterised one.
    async fn script(&mut self, sql: &str) -> Result<(), MirrorError> {
        self.simple_query(sql).await?.into_results().await?;
        Ok(())
    }

    async fn execute(&mut self, sql: Sql) -> Result<u64, MirrorError> {
        Ok(bind(sql).execute(self).await?.total())
    }

    async fn query(&mut self, sql: Sql) -> Result<Vec<Row>, MirrorError> {
        let rows = bind(sql).query(self).await?.into_first_result().await?;
        let cell = |row: &tiberius::Row, at| Ok(row.try_get::<&str, _>(at)?.map(str::to_owned));
        rows.iter().map(|row| (0..row.len()).map(|at| cell(row, at)).collect()).collect()
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    const DONE: [u8; 13] = [0xfd, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    /// Its one option says that the server has no TLS.
    const PRELOGIN: [u8; 7] = [1, 0, 6, 0, 1, 0xff, 2];

    fn utf16(text: &str) -> Vec<u8> {
        text.encode_utf16().flat_map(u16::to_le_bytes).collect()
    }

    fn counted(bytes: &[u8]) -> Vec<u8> {
        [&(bytes.len() as u16).to_le_bytes(), bytes].concat()
    }

    /// Answers each TDS packet of one connection with the next of `replies`, and returns the last that it got.
    async fn serve(listener: &TcpListener, replies: &[&[u8]]) -> Vec<u8> {
        let (mut socket, mut request) = (listener.accept().await.unwrap().0, Vec::new());
        for reply in replies {
            let header = socket.read_u64().await.unwrap();
            request = vec![0; usize::from((header >> 32) as u16) - 8];
            socket.read_exact(&mut request).await.unwrap();
            let length = (reply.len() as u16 + 8).to_be_bytes();
            socket.write_all(&[&[4, 1], &length[..], &[0; 4], reply].concat()).await.unwrap();
        }
        request
    }

    async fn listen() -> (TcpListener, u16) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        (listener, port)
    }

    fn at(port: u16, settings: &str) -> Result<Config, String> {
        config(&format!("127.0.0.1:{port};database=d;uid=u;{settings}"), &mut Vec::new())
    }

    #[actix::test]
    async fn a_redirect_is_followed_and_the_session_counts_rows() {
        let ((gateway, port), (server, routed_port)) = (listen().await, listen().await);
        let address =
            [&[0], &routed_port.to_le_bytes()[..], &[11, 0], &utf16(r"127.0.0.1\i")].concat();
        let change = [&[20], &counted(&address)[..], &[0, 0]].concat();
        let redirect = [&[0xe3], &counted(&change)[..], &DONE].concat();
        let config = at(port, "password={a;b};encrypt=no").unwrap();
        let (replies, routed_replies) = ([&PRELOGIN[..], &redirect], [&PRELOGIN[..], &DONE, &DONE]);
        let (connected, _, batch) = tokio::join!(
            connect(&config),
            serve(&gateway, &replies),
            serve(&server, &routed_replies)
        );
        connected.unwrap();
        assert!(memchr::memmem::find(&batch, &utf16("SET NOCOUNT OFF")).is_some());
    }

    #[test]
    fn a_warning_has_no_part_of_a_password() {
        let mut warnings = Vec::new();
        config("db;database=d;user=u;password=a;hunter2=b;schema=s;encrypt=true", &mut warnings)
            .unwrap();
        assert!(!warnings[0].contains("hunter2") && warnings[1].contains("schema"), "{warnings:?}");
    }

    #[actix::test]
    async fn no_spelling_of_encrypt_logs_in_without_tls() {
        let (server, port) = listen().await;
        for value in ["true", "True", "yes", "Mandatory"] {
            let config = at(port, &format!("password=p;Encrypt={value}")).unwrap();
            let (connected, _) = tokio::join!(connect(&config), serve(&server, &[&PRELOGIN]));
            assert!(connected.unwrap_err().to_string().contains("encryption"), "{value}");
        }
        let strict = at(port, "password=p;encrypt=strict").unwrap();
        let first_byte = async { server.accept().await.unwrap().0.read_u8().await.unwrap() };
        assert_eq!(tokio::join!(connect(&strict), first_byte).1, 0x16, "a TLS handshake");
        assert!(at(port, "password=p;encrypt=ture").unwrap_err().contains("encrypt"));
    }
}
