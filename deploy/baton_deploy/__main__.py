from baton_deploy.cli import main

main()
