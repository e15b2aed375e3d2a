"""`latentprep report`: a static page that shows what a folder holds."""
