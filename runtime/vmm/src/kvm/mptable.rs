//! The processors and interrupt pins, as Intel's MultiProcessor Specification 1.4 lists them.

use super::ioapic;
use crate::layout::FIRST_IRQ;

/// The first place where Linux looks. It maps and unmaps a page for each 16 bytes that it tries.
pub const POINTER: u64 = 0;
pub const TABLE: u64 = 0xf_0000;

const REVISION: u8 = 4;
const HEADER_LEN: usize = 44;
const LOCAL_APIC: u32 = 0xfee0_0000;
const LOCAL_APIC_VERSION: u8 = 0x14;
const ENABLED: u8 = 1;
const BOOTS: u8 = 2;

const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC: u8 = 2;
const IO_INTERRUPT: u8 = 3;

pub fn pointer() -> Vec<u8> {
    let address = (TABLE as u32).to_le_bytes();
    checksummed([b"_MP_", &address[..], &[1, REVISION], &[0; 6]].concat(), 10)
}

pub fn table(vcpus: u8, devices: u8) -> Vec<u8> {
    let mut entries = Vec::new();
    for id in 0..vcpus {
        let flags = if id == 0 { ENABLED | BOOTS } else { ENABLED };
        entries.push([&[PROCESSOR, id, LOCAL_APIC_VERSION, flags][..], &[0; 16]].concat());
    }
    entries.push([&[BUS, 0][..], b"ISA   "].concat());
    let address = (ioapic::BASE as u32).to_le_bytes();
    entries.push([[IO_APIC, ioapic::ID, ioapic::VERSION, ENABLED], address].concat());
    for irq in (FIRST_IRQ as u8..).take(devices.into()) {
        // Zero flags mean as on the bus, which for ISA is a rising edge.
        entries.push(vec![IO_INTERRUPT, 0, 0, 0, 0, irq, ioapic::ID, irq]);
    }

    let body = entries.concat();
    let table = [
        &b"PCMP"[..],
        &((HEADER_LEN + body.len()) as u16).to_le_bytes(),
        &[REVISION, 0],
        b"PVISOR  ",
        b"MICROVM     ",
        &[0; 6],
        &(entries.len() as u16).to_le_bytes(),
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &body,
    ];
    checksummed(table.concat(), 7)
}

fn checksummed(mut bytes: Vec<u8>, at: usize) -> Vec<u8> {
    bytes[at] = bytes.iter().fold(0u8, |sum, &byte| sum.wrapping_sub(byte));
    bytes
}
