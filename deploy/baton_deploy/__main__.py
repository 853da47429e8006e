from baton_deploy.cli.main import main

main()
