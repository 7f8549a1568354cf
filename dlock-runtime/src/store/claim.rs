//! A claim, and the values that describe one.

use std::{fmt, num::NonZeroU32, sync::Arc, time::Duration};

use once_cell::sync::Lazy;
use smol_str::SmolStr;

/// A claim's place in its key's queue.
pub type Ticket = u64;

/// A token is a ticket followed by this many bits, which count the hand-offs within a process.
pub const PASS_BITS: u32 = 10;

/// The start of a key's queue as it stood at one instant, in ticket order, with no gaps.
///
/// It runs at least through the last claim that the [grant rule](super::grant) admits. Expired
/// claims that are still stored must be listed: leaving one out would admit the next.
///
/// A store that counts holders itself may instead list only some of them, such as the first, or
/// those of the client that it is telling.
pub type Front = Arc<[Claim]>;

/// Names one claim, for good.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ClaimId {
    /// Random, and the same for all claims of one backend in one process. Wake-ups go to it.
    pub client: u64,
    /// Counts that client's claims.
    pub serial: u64,
}

impl ClaimId {
    /// The id as one number, client first.
    #[must_use]
    pub fn to_u128(self) -> u128 {
        (u128::from(self.client) << 64) | u128::from(self.serial)
    }

    /// The inverse of [`to_u128`](Self::to_u128).
    #[must_use]
    pub fn from_u128(id: u128) -> Self {
        Self { client: (id >> 64) as u64, serial: id as u64 }
    }
}

/// How a claim shares its key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, displaydoc::Display)]
#[non_exhaustive]
pub enum Mode {
    /// With nobody.
    #[default]
    #[displaydoc("exclusive")]
    Exclusive,
    /// With any number of readers.
    #[displaydoc("shared")]
    Shared,
    /// As one of at most this many.
    #[displaydoc("1 of {0}")]
    Permit(NonZeroU32),
}

impl Mode {
    /// The stored form: -1 for exclusive, 0 for shared, N for one of N permits.
    #[must_use]
    pub fn code(self) -> i64 {
        match self {
            Self::Exclusive => -1,
            Self::Shared => 0,
            Self::Permit(permits) => permits.get().into(),
        }
    }

    /// The inverse of [`code`](Self::code).
    #[must_use]
    pub fn from_code(code: i64) -> Option<Self> {
        match code {
            -1 => Some(Self::Exclusive),
            _ => Some(NonZeroU32::new(code.try_into().ok()?).map_or(Self::Shared, Self::Permit)),
        }
    }
}

/// The process and function behind a claim.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Owner(SmolStr);

impl Owner {
    /// The most bytes in the stored form.
    pub const MAX_LEN: usize = 255;

    /// `function` in this process.
    #[must_use]
    pub fn here(function: &str) -> Self {
        static PROCESS: Lazy<String> = Lazy::new(|| {
            let host = gethostname::gethostname();
            format!("{} {} ", std::process::id(), host.to_string_lossy().replace(' ', "-"))
        });
        Self::from_stored(&[&PROCESS, function].concat())
    }

    /// The same owner, whose clones then cost nothing. Its memory is never freed.
    #[must_use]
    pub fn leak(self) -> Self {
        Self(SmolStr::new_static(self.0.to_string().leak()))
    }

    /// Reads the stored form. Any text is accepted, and cut or cleaned to fit.
    #[must_use]
    pub fn from_stored(text: &str) -> Self {
        let text = &text[..text.floor_char_boundary(Self::MAX_LEN)];
        if text.contains(char::is_control) {
            return Self(text.replace(char::is_control, "?").into());
        }
        Self(text.into())
    }

    /// The stored form, `pid host function`, which has no control characters.
    #[must_use]
    pub fn as_stored(&self) -> &str {
        &self.0
    }

    /// The process id on its host.
    #[must_use]
    pub fn pid(&self) -> u32 {
        self.field(0).parse().unwrap_or_default()
    }

    /// The host's name.
    #[must_use]
    pub fn host(&self) -> &str {
        self.field(1)
    }

    /// The annotated function, or the label of the [`Lock`](crate::Lock).
    #[must_use]
    pub fn function(&self) -> &str {
        self.field(2)
    }

    fn field(&self, index: usize) -> &str {
        self.0.splitn(3, ' ').nth(index).unwrap_or_default()
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {} on {})", self.function(), self.pid(), self.host())
    }
}

/// A claim in a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claim {
    /// Its id.
    pub id: ClaimId,
    /// Its place.
    pub ticket: Ticket,
    /// How it shares the key.
    pub mode: Mode,
    /// Who made it. A [`Front`] needs this only for its first claim.
    pub owner: Option<Owner>,
    /// How long until it expires, if the store knows.
    pub left: Option<Duration>,
}

impl Claim {
    /// A claim whose owner and expiry are not known.
    #[must_use]
    pub fn new(id: ClaimId, ticket: Ticket, mode: Mode) -> Self {
        Self { id, ticket, mode, owner: None, left: None }
    }
}
