"""The generated code that joins the runtime to a host."""
