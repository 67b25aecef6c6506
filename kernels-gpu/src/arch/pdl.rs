//! Programmatic dependent launch (PDL): a kernel may start while the one before it in the stream ends.

unsafe extern "unadjusted" {
    /// Waits until the kernels ahead in the stream have ended and their writes can be seen.
    #[link_name = "llvm.nvvm.griddepcontrol.wait"]
    pub safe fn wait();
    /// Lets the next kernel in the stream start, if it was launched with PDL.
    #[link_name = "llvm.nvvm.griddepcontrol.launch.dependents"]
    pub safe fn launch_dependents();
}
