//! Writes statements, each in one pass. Only digits and hex come from the values.

/// The most names or ids that a row is compared with one by one. `CASE` is quicker for the server
/// to parse than a search, and slower to run.
const LONGEST_CASE: usize = 32;

/// Text and the names of its `{holes}`, in turn.
pub(super) struct Template(Vec<String>);

impl Template {
    pub(super) fn new(script: &str) -> Self {
        Self(script.split(['{', '}']).map(str::to_owned).collect())
    }

    pub(super) fn has(&self, hole: &str) -> bool {
        self.0.iter().any(|part| part == hole)
    }
}

/// A message being written.
#[derive(Default)]
pub(super) struct Sql {
    pub(super) text: String,
    /// The values of a statement that is to be prepared. Otherwise they are in the text.
    pub(super) parameters: Option<Vec<Parameter>>,
}

pub(super) enum Parameter {
    Number(i64),
    Bytes(Vec<u8>),
}

impl Sql {
    /// One statement, whose text is the same whatever its values.
    pub(super) fn prepared() -> Self {
        Self { parameters: Some(Vec::new()), ..Self::default() }
    }

    pub(super) fn of(text: impl Into<String>) -> Self {
        Self { text: text.into(), parameters: None }
    }

    pub(super) fn text(&mut self, text: &str) -> &mut Self {
        self.text.push_str(text);
        self
    }

    pub(super) fn number(&mut self, number: i64) -> &mut Self {
        let Some(parameters) = &mut self.parameters else {
            return self.text(itoa::Buffer::new().format(number));
        };
        parameters.push(Parameter::Number(number));
        self.text("?")
    }

    pub(super) fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        let Some(parameters) = &mut self.parameters else {
            return self.text("x'").hex(bytes).text("'");
        };
        parameters.push(Parameter::Bytes(bytes.to_vec()));
        self.text("?")
    }

    pub(super) fn hex(&mut self, bytes: &[u8]) -> &mut Self {
        let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble & 15)]);
        self.text.reserve(bytes.len() * 2);
        for &byte in bytes {
            self.text.push(digit(byte >> 4));
            self.text.push(digit(byte));
        }
        self
    }

    pub(super) fn fill(
        &mut self,
        template: &Template,
        write: impl for<'s> Fn(&'s mut Self, &str) -> &'s mut Self,
    ) -> &mut Self {
        for (index, part) in template.0.iter().enumerate() {
            if index % 2 == 0 {
                self.text(part)
            } else {
                write(self, part)
            };
        }
        self
    }

    /// An empty list is `NULL`, which nothing is `IN`.
    pub(super) fn list<T>(
        &mut self,
        separator: &str,
        items: impl IntoIterator<Item = T>,
        write: impl Fn(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        let mut items = items.into_iter();
        let Some(first) = items.next() else { return self.text("NULL") };
        items.fold(write(self, first), |sql, item| write(sql.text(separator), item))
    }

    /// An expression that gives a pair's value in the row whose `column` has the pair's bytes. In
    /// any other row it may give anything.
    pub(super) fn lookup<K: AsRef<[u8]>, V: Copy + PartialEq>(
        &mut self,
        column: &str,
        pairs: impl Iterator<Item = (K, V)>,
        write: fn(&mut Self, V) -> &mut Self,
    ) -> &mut Self {
        let mut pairs: Vec<_> = pairs.collect();
        pairs.sort_by(|a, b| a.0.as_ref().cmp(b.0.as_ref()));
        self.search(column, &pairs, write)
    }

    fn search<K: AsRef<[u8]>, V: Copy + PartialEq>(
        &mut self,
        column: &str,
        sorted: &[(K, V)],
        write: fn(&mut Self, V) -> &mut Self,
    ) -> &mut Self {
        let Some(&(_, first)) = sorted.first() else { return self.text("NULL") };
        if sorted.iter().all(|(_, value)| *value == first) {
            write(self, first)
        } else if sorted.len() <= LONGEST_CASE {
            self.text("CASE ").text(column);
            for (key, value) in sorted {
                write(self.text(" WHEN ").bytes(key.as_ref()).text(" THEN "), *value);
            }
            self.text(" END")
        } else {
            let (before, from) = sorted.split_at(sorted.len() / 2);
            self.text("IF(").text(column).text("<").bytes(from[0].0.as_ref()).text(",");
            self.search(column, before, write).text(",").search(column, from, write).text(")")
        }
    }
}
