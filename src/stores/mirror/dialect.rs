//! Where the four databases spell the same thing differently.

use std::fmt::Write;

use serde_json::Value;

use crate::time::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Sqlite,
    Postgres,
    MySql,
    SqlServer,
}

impl Dialect {
    pub fn begin(self) -> &'static str {
        match self {
            Self::Sqlite => "BEGIN IMMEDIATE",
            Self::Postgres | Self::MySql => "BEGIN",
            Self::SqlServer => "BEGIN TRANSACTION",
        }
    }

    pub fn rollback(self) -> &'static str {
        match self {
            // Some errors have rolled the transaction back already.
            Self::SqlServer => "IF @@TRANCOUNT > 0 ROLLBACK",
            _ => "ROLLBACK",
        }
    }

    /// The columns, each cast to text.
    pub fn as_text(self, columns: &str) -> String {
        let text = match self {
            Self::Sqlite | Self::Postgres => "TEXT",
            Self::MySql => "CHAR",
            Self::SqlServer => "NVARCHAR(MAX)",
        };
        columns
            .split(", ")
            .map(|column| format!("CAST({column} AS {text})"))
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// Goes after an `ORDER BY`.
    pub fn first(self, count: usize) -> String {
        match self {
            Self::SqlServer => format!(" OFFSET 0 ROWS FETCH NEXT {count} ROWS ONLY"),
            _ => format!(" LIMIT {count}"),
        }
    }

    pub fn length_of(self, column: &str) -> String {
        format!("{}(RTRIM({column}))", if self == Self::SqlServer { "LEN" } else { "LENGTH" })
    }
}

#[derive(Clone, Debug)]
pub enum Param {
    Text(Option<String>),
    Integer(i64),
}

/// A statement under construction. Values only ever go in as parameters.
#[derive(Clone, Debug)]
pub struct Sql {
    dialect: Dialect,
    has_varchar: bool,
    pub text: String,
    pub params: Vec<Param>,
    postgres_types: Vec<&'static str>,
}

impl Sql {
    pub fn new(dialect: Dialect, has_varchar: bool, text: &str) -> Self {
        let (params, postgres_types) = Default::default();
        Self { dialect, has_varchar, text: text.to_owned(), params, postgres_types }
    }

    pub fn then(mut self, text: &str) -> Self {
        self.text.push_str(text);
        self
    }

    /// `postgres_type` is for PostgreSQL, which converts no text by itself.
    fn param(mut self, param: Param, postgres_type: &'static str) -> Self {
        self.params.push(param);
        self.postgres_types.push(postgres_type);
        let number = self.params.len();
        let _ = match self.dialect {
            Dialect::Sqlite | Dialect::MySql => self.text.write_char('?'),
            Dialect::Postgres => write!(self.text, "${number}::{postgres_type}"),
            Dialect::SqlServer => write!(self.text, "@P{number}"),
        };
        self
    }

    pub fn text<'a>(self, value: impl Into<Option<&'a str>>) -> Self {
        self.param(Param::Text(value.into().map(str::to_owned)), "text")
    }

    /// A value for a `CHAR(36)` column. Compared as text, it could not use the column's index.
    pub fn key(self, value: &str) -> Self {
        match self.dialect {
            Dialect::SqlServer => self.varchar(value),
            _ => self.param(Param::Text(Some(value.to_owned())), "bpchar"),
        }
    }

    /// To compare with the column, whose index needs a value of its own type.
    fn session_id(self, id: &str) -> Self {
        if self.has_varchar { self.varchar(id) } else { self.text(id) }
    }

    fn varchar(self, value: &str) -> Self {
        self.then("CAST(").text(value).then(" AS VARCHAR(100))")
    }

    pub fn integer(self, value: i64) -> Self {
        self.param(Param::Integer(value), "bigint")
    }

    pub fn json(self, value: Option<&Value>) -> Self {
        self.param(Param::Text(value.map(Value::to_string)), "jsonb")
    }

    pub fn time(self, value: Option<Timestamp>) -> Self {
        // SQLite orders these as text, so they must be spelled exactly as Prisma spells them.
        let spell = |time: Timestamp| match self.dialect {
            Dialect::Sqlite => time.to_string().replace('Z', "+00:00"),
            Dialect::SqlServer => time.to_string().replace('Z', ""),
            _ => time.to_string().replace('Z', "").replace('T', " "),
        };
        let text = value.map(spell);
        self.param(Param::Text(text), "timestamp")
    }

    /// For the columns that keep whole seconds, where some databases would round and others cut.
    pub fn message_time(self, value: Timestamp) -> Self {
        let whole = matches!(self.dialect, Dialect::Postgres | Dialect::MySql);
        self.time(Some(if whole { Timestamp(value.0 - value.0.rem_euclid(1000)) } else { value }))
    }

    /// The condition on `session_id`. MySQL and SQL Server usually compare text without case.
    pub fn of_session(self, id: &str) -> Self {
        let sql = self.then(" session_id = ").session_id(id);
        match sql.dialect {
            Dialect::MySql => {
                sql.then(" AND CAST(session_id AS BINARY) = CAST(").text(id).then(" AS BINARY)")
            }
            Dialect::SqlServer => {
                // It ignores spaces at the end in any collation.
                let sql = sql.then(" AND (session_id + N'.') COLLATE Latin1_General_BIN2 = ");
                sql.session_id(id).then(" + N'.'")
            }
            _ => sql,
        }
    }

    /// With several ids, it may also match one that differs from them in case or in spaces at its end.
    pub fn of_sessions(self, ids: &[&str]) -> Self {
        match ids {
            [id] => self.of_session(id),
            _ => self.then(" session_id").among(ids, |sql, id| sql.session_id(id)),
        }
    }

    /// Follows a column's name. `add` gives the value of each of the items, of which there is at least one.
    pub fn among<T>(
        self,
        items: impl IntoIterator<Item = T>,
        add: impl Fn(Self, T) -> Self,
    ) -> Self {
        match self.dialect {
            Dialect::Postgres => self.then(" = ANY(").arrays(items, add).then(")"),
            _ => self.then(" IN (").each(items, add).then(")"),
        }
    }

    /// Follows the columns of an `INSERT`. `add` gives the values of each of the rows, of which there is at least one.
    pub fn rows<T>(
        self,
        items: impl IntoIterator<Item = T>,
        add: impl Fn(Self, T) -> Self,
    ) -> Self {
        match self.dialect {
            Dialect::Postgres => self.then(" SELECT * FROM unnest(").arrays(items, add).then(")"),
            _ => self.then(" VALUES ").each(items, |sql, item| add(sql.then("("), item).then(")")),
        }
    }

    /// One parameter for each column. Behind a pooler PostgreSQL plans every statement anew, which for a
    /// parameter for each value takes longer than running it.
    fn arrays<T>(self, items: impl IntoIterator<Item = T>, add: impl Fn(Self, T) -> Self) -> Self {
        let mut columns: Vec<(String, &str)> = Vec::new();
        for item in items {
            let row = add(Self::new(self.dialect, self.has_varchar, ""), item);
            if columns.is_empty() {
                columns.extend(row.postgres_types.iter().map(|kind| (String::new(), *kind)));
            }
            for ((array, _), param) in columns.iter_mut().zip(row.params) {
                array.push(if array.is_empty() { '{' } else { ',' });
                let _ = match param {
                    Param::Text(None) => array.write_str("NULL"),
                    Param::Text(Some(text)) => {
                        write!(array, "\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
                    }
                    Param::Integer(number) => write!(array, "{number}"),
                };
            }
        }
        self.each(columns, |sql, (array, kind)| {
            sql.param(Param::Text(Some(array + "}")), kind).then("[]")
        })
    }

    /// Adds each item with a comma between them.
    pub fn each<T>(
        self,
        items: impl IntoIterator<Item = T>,
        add: impl Fn(Self, T) -> Self,
    ) -> Self {
        let separated =
            |sql: Self, (index, item)| add(sql.then(if index == 0 { "" } else { ", " }), item);
        items.into_iter().enumerate().fold(self, separated)
    }

    /// A little more than what goes on the wire.
    pub fn bytes(&self) -> usize {
        let size =
            |param: &Param| if let Param::Text(Some(text)) = param { text.len() + 16 } else { 16 };
        self.text.len() + self.params.iter().map(size).sum::<usize>()
    }
}
