//! The fixed newstyle handshake, from bytes to bytes.

use super::wire::{ALLOCATION, Fields, MAX_PAYLOAD, Terms};
use crate::BLOCK_SIZE;

/// The two magics, then the flags for fixed newstyle and for leaving out the padding.
pub(super) const GREETING: &[u8] = b"NBDMAGICIHAVEOPT\0\x03";
const CLIENT_FIXED_NEWSTYLE: u32 = 1 << 0;
const CLIENT_NO_ZEROES: u32 = 1 << 1;
const OPTION_HEADER: usize = 16;
/// A string in an option has at most 4 KiB. A longer option than this ends the connection.
pub(super) const MAX_OPTION: usize = 64 << 10;
const OPTION_REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;
const OPT_STRUCTURED_REPLY: u32 = 8;
const OPT_LIST_META_CONTEXT: u32 = 9;
const OPT_SET_META_CONTEXT: u32 = 10;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_META_CONTEXT: u32 = 4;
const UNSUPPORTED: Refusal = (1 << 31 | 1, "the option is not supported");
const MALFORMED: Refusal = (1 << 31 | 3, "the option is malformed");
const UNSTRUCTURED: Refusal = (1 << 31 | 3, "metadata contexts need structured replies");
const UNKNOWN_EXPORT: Refusal = (1 << 31 | 6, "there is no such export: leave the name empty");

const INFO_EXPORT: u16 = 0;
const INFO_BLOCK_SIZE: u16 = 3;

const HAS_FLAGS: u16 = 1 << 0;
const SEND_FLUSH: u16 = 1 << 2;
const SEND_FUA: u16 = 1 << 3;
const SEND_TRIM: u16 = 1 << 5;
const SEND_WRITE_ZEROES: u16 = 1 << 6;
const SEND_DF: u16 = 1 << 7;
const CAN_MULTI_CONN: u16 = 1 << 8;
const SEND_FAST_ZERO: u16 = 1 << 11;

const ALLOCATION_NAME: &[u8] = b"base:allocation";

type Refusal = (u32, &'static str);

pub(super) struct Export {
    pub(super) name: String,
    pub(super) size: u64,
}

impl Export {
    fn find(&self, name: &[u8]) -> Result<(), Refusal> {
        if name.is_empty() || name == self.name.as_bytes() { Ok(()) } else { Err(UNKNOWN_EXPORT) }
    }
}

pub(super) enum Next {
    Negotiate,
    Transmit(Terms),
    Close,
}

#[derive(Default)]
pub(super) struct Handshake {
    client_flags: Option<u32>,
    terms: Terms,
}

struct Replies<'a> {
    option: u32,
    output: &'a mut Vec<u8>,
}

impl Replies<'_> {
    fn add(&mut self, kind: u32, fields: &[&[u8]]) {
        let data = fields.concat();
        self.output.extend(OPTION_REPLY_MAGIC.to_be_bytes());
        self.output.extend([self.option, kind, data.len() as u32].into_iter().flat_map(u32::to_be_bytes));
        self.output.extend(data);
    }
}

impl Handshake {
    /// Answers the first message in `input`, and gives its length. `None` if it has not all arrived.
    pub(super) fn step(
        &mut self,
        input: &[u8],
        export: &Export,
        output: &mut Vec<u8>,
    ) -> Option<(usize, Next)> {
        let mut fields = Fields(input);
        let Some(client_flags) = self.client_flags else {
            let flags = *self.client_flags.insert(fields.u32()?);
            let known = flags & !(CLIENT_FIXED_NEWSTYLE | CLIENT_NO_ZEROES) == 0;
            return Some((4, if known { Next::Negotiate } else { Next::Close }));
        };
        let (magic, option, len) = (fields.next()?, fields.u32()?, fields.u32()? as usize);
        if magic != *b"IHAVEOPT" || len > MAX_OPTION {
            return Some((0, Next::Close));
        }
        let data = fields.0.get(..len)?;
        let next = match option {
            // This option has no way to be refused.
            OPT_EXPORT_NAME if export.find(data).is_err() => Next::Close,
            OPT_EXPORT_NAME => {
                output.extend(self.describe(export));
                output.extend(&[0; 124][..if client_flags & CLIENT_NO_ZEROES == 0 { 124 } else { 0 }]);
                Next::Transmit(self.terms)
            }
            _ => {
                let mut replies = Replies { option, output };
                let answer = self.answer(Fields(data), export, &mut replies);
                let (kind, text) = answer.as_ref().err().copied().unwrap_or((REP_ACK, ""));
                replies.add(kind, &[text.as_bytes()]);
                answer.unwrap_or(Next::Negotiate)
            }
        };
        Some((OPTION_HEADER + len, next))
    }

    /// The size and the transmission flags.
    fn describe(&self, export: &Export) -> Vec<u8> {
        let always = HAS_FLAGS | SEND_FLUSH | SEND_FUA | SEND_TRIM | SEND_WRITE_ZEROES | SEND_FAST_ZERO;
        let flags = always | CAN_MULTI_CONN | if self.terms.structured { SEND_DF } else { 0 };
        [&export.size.to_be_bytes()[..], &flags.to_be_bytes()].concat()
    }

    /// Adds all of an option's replies but the last.
    fn answer(&mut self, mut data: Fields, export: &Export, replies: &mut Replies) -> Result<Next, Refusal> {
        match replies.option {
            OPT_ABORT => return Ok(Next::Close),
            OPT_LIST | OPT_STRUCTURED_REPLY if !data.0.is_empty() => return Err(MALFORMED),
            OPT_LIST => {
                replies.add(REP_SERVER, &[&(export.name.len() as u32).to_be_bytes(), export.name.as_bytes()])
            }
            OPT_STRUCTURED_REPLY => self.terms.structured = true,
            OPT_INFO | OPT_GO => {
                let name = data.string().ok_or(MALFORMED)?;
                data.u16().filter(|&requests| usize::from(requests) * 2 == data.0.len()).ok_or(MALFORMED)?;
                export.find(name)?;
                replies.add(REP_INFO, &[&INFO_EXPORT.to_be_bytes(), &self.describe(export)]);
                // These bind a client to nothing beyond the defaults, so it need not have asked.
                let sizes = [1, BLOCK_SIZE as u32, MAX_PAYLOAD].map(u32::to_be_bytes);
                replies.add(REP_INFO, &[&INFO_BLOCK_SIZE.to_be_bytes(), sizes.as_flattened()]);
                if replies.option == OPT_GO {
                    return Ok(Next::Transmit(self.terms));
                }
            }
            OPT_LIST_META_CONTEXT | OPT_SET_META_CONTEXT => self.contexts(data, export, replies)?,
            _ => return Err(UNSUPPORTED),
        }
        Ok(Next::Negotiate)
    }

    fn contexts(&mut self, mut data: Fields, export: &Export, replies: &mut Replies) -> Result<(), Refusal> {
        let listing = replies.option == OPT_LIST_META_CONTEXT;
        // Even a selection that fails replaces the one before it.
        self.terms.allocation &= listing;
        if !listing && !self.terms.structured {
            return Err(UNSTRUCTURED);
        }
        let (name, queries) = data.string().zip(data.u32()).ok_or(MALFORMED)?;
        let mut found = listing && queries == 0;
        for _ in 0..queries {
            let query = data.string().ok_or(MALFORMED)?;
            found |= query == ALLOCATION_NAME || listing && query == b"base:";
        }
        if !data.0.is_empty() {
            return Err(MALFORMED);
        }
        export.find(name)?;
        if found {
            self.terms.allocation |= !listing;
            let id = if listing { 0 } else { ALLOCATION };
            replies.add(REP_META_CONTEXT, &[&id.to_be_bytes(), ALLOCATION_NAME]);
        }
        Ok(())
    }
}
