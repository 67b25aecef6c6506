//! Programmatic dependent launch (PDL): a kernel may start while the one before it in the stream ends.

use super::IS_HOPPER_OR_LATER;

unsafe extern "unadjusted" {
    #[link_name = "llvm.nvvm.griddepcontrol.wait"]
    safe fn griddepcontrol_wait();
    #[link_name = "llvm.nvvm.griddepcontrol.launch.dependents"]
    safe fn griddepcontrol_launch_dependents();
}

/// Waits until the kernels ahead in the stream have ended and their writes can be seen.
pub fn wait() {
    if IS_HOPPER_OR_LATER {
        griddepcontrol_wait();
    }
}

/// Lets the next kernel in the stream start, if it was launched with PDL.
pub fn launch_dependents() {
    if IS_HOPPER_OR_LATER {
        griddepcontrol_launch_dependents();
    }
}
