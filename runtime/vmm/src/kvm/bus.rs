//! What answers a vCPU's port and memory accesses. Where nothing does, reads give all ones.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use kvm_ioctls::VmFd;

use super::ioapic::{self, IoApic};
use super::mmio::{self, Transport};
use crate::console::Console;
use crate::vm::Machine;
use crate::{Stop, lock};

// As much of a 16550 as the early console uses.
const UART_DATA: u16 = 0x3f8;
const UART_LINE_CONTROL: u16 = 0x3fb;
const UART_LINE_STATUS: u16 = 0x3fd;
const DIVISOR_LATCH: u8 = 0x80;
const TRANSMITTER_IDLE: u8 = 0x60;

pub struct Bus {
    pub vm: VmFd,
    pub transports: Vec<Transport>,
    pub ioapic: Mutex<IoApic>,
    console: Arc<Console>,
    divisor_latch: AtomicBool,
    port_exits: AtomicU64,
    mmio_exits: AtomicU64,
}

impl Bus {
    pub fn new(vm: VmFd, transports: Vec<Transport>, machine: &Machine) -> Self {
        Self {
            vm,
            transports,
            ioapic: Mutex::new(IoApic::new()),
            console: machine.console.clone(),
            divisor_latch: AtomicBool::new(false),
            port_exits: AtomicU64::new(0),
            mmio_exits: AtomicU64::new(0),
        }
    }

    pub fn exits(&self) -> [(&'static str, u64); 2] {
        [("user_io", self.port_exits.load(Relaxed)), ("user_mmio", self.mmio_exits.load(Relaxed))]
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        self.port_exits.fetch_add(1, Relaxed);
        data.fill(match port {
            UART_LINE_STATUS => TRANSMITTER_IDLE,
            UART_LINE_CONTROL => 0,
            _ => 0xff,
        });
    }

    pub fn write_port(&self, port: u16, data: &[u8]) {
        self.port_exits.fetch_add(1, Relaxed);
        match (port, data) {
            (UART_DATA, _) if !self.divisor_latch.load(Relaxed) => self.console.push(data),
            (UART_LINE_CONTROL, [value]) => {
                self.divisor_latch.store(value & DIVISOR_LATCH != 0, Relaxed);
            }
            _ => {}
        }
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        self.mmio_exits.fetch_add(1, Relaxed);
        let value = match (ioapic_offset(address), self.transport(address)) {
            (Some(offset), _) => lock(&self.ioapic).read(offset),
            (_, Some((transport, register))) => transport.read(register),
            _ => u32::MAX,
        };
        match data.len() {
            4 => data.copy_from_slice(&value.to_le_bytes()),
            _ => data.fill(0xff),
        }
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) -> Result<(), Stop> {
        self.mmio_exits.fetch_add(1, Relaxed);
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else { return Ok(()) };
        if let Some(offset) = ioapic_offset(address) {
            lock(&self.ioapic)
                .write(offset, value, &self.vm)
                .map_err(|error| Stop::Engine(format!("cannot route an interrupt: {error}")))?;
        } else if let Some((transport, register)) = self.transport(address) {
            transport.write(register, value);
        }
        Ok(())
    }

    fn transport(&self, address: u64) -> Option<(&Transport, u32)> {
        let (index, register) = mmio::decode(address)?;
        Some((self.transports.get(index)?, register))
    }
}

fn ioapic_offset(address: u64) -> Option<u64> {
    address.checked_sub(ioapic::BASE).filter(|&offset| offset < ioapic::LEN)
}
